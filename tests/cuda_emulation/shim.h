// Runs CUDA source on the CPU, for tests. Each thread of a block is a coroutine that runs until
// it ends or waits at a barrier or a shuffle. One warp runs as far as it can before the next
// starts, in alternating order, so a missing barrier gives a wrong result.
#include <ucontext.h>

#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float __uint_as_float(unsigned u) { float f; std::memcpy(&f, &u, 4); return f; }
inline unsigned __float_as_uint(float f) { unsigned u; std::memcpy(&u, &f, 4); return u; }

static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum Status { OK, WRONG_ARGUMENTS, DEADLOCK, MISALIGNED };
constexpr unsigned MOST = 1024, WARP = 32;

static ucontext_t scheduler, contexts[MOST];
static char stacks[MOST][1 << 15];
static State states[MOST];
static double lanes[MOST];
static std::function<void()> body;
static Status status;

inline void wait(State state) {
    states[threadIdx.x] = state;
    swapcontext(&contexts[threadIdx.x], &scheduler);
}

inline unsigned count(State state, unsigned first, unsigned end) {
    unsigned found = 0;
    for (unsigned t = first; t < end; ++t) found += states[t] == state;
    return found;
}

inline void run_warp(unsigned first) {
    do {
        for (unsigned t = first; t < first + WARP; ++t) {
            if (states[t] != READY && states[t] != AT_SHUFFLE) continue;
            threadIdx = {t, 0, 0};
            swapcontext(&scheduler, &contexts[t]);
        }
    } while (count(AT_SHUFFLE, first, first + WARP) == WARP);
}

inline void run_block(bool backwards) {
    const unsigned threads = blockDim.x;
    for (unsigned t = 0; t < threads; ++t) {
        getcontext(&contexts[t]);
        contexts[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
        makecontext(&contexts[t], [] { body(); wait(DONE); }, 0);
        states[t] = READY;
    }
    while (count(DONE, 0, threads) < threads) {
        for (unsigned w = 0; w < threads; w += WARP) run_warp(backwards ? threads - WARP - w : w);
        const unsigned waiting = count(AT_BARRIER, 0, threads);
        if (count(AT_SHUFFLE, 0, threads) || (waiting && waiting < threads)) {
            status = DEADLOCK;
            return;
        }
        for (unsigned t = 0; t < waiting; ++t) states[t] = READY;
    }
}

template <class... A, std::size_t... I>
int launch(void (*kernel)(A...), void** args, const long* sizes, std::index_sequence<I...>) {
    if (sizes[0] != sizeof...(A) || ((sizes[I + 1] != sizeof(A)) || ...)) return WRONG_ARGUMENTS;
    body = [=] { kernel(*static_cast<A*>(args[I])...); };
    status = OK;
    for (unsigned y = 0; y < gridDim.y; ++y)
        for (unsigned x = 0; x < gridDim.x; ++x) {
            blockIdx = {x, y, 0};
            run_block((x + y) % 2);
        }
    return status;
}

// `shape` is grid x, grid y and threads. `sizes` is the number of arguments, then their bytes.
template <class... A>
int launch(void (*kernel)(A...), const long* shape, void** args, const long* sizes) {
    gridDim = {(unsigned)shape[0], (unsigned)shape[1], 1};
    blockDim = {(unsigned)shape[2], 1, 1};
    return launch(kernel, args, sizes, std::index_sequence_for<A...>());
}

}  // namespace shim

// Called by -fsanitize=alignment: x86 forgives a misaligned access, and a GPU does not.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { shim::status = shim::MISALIGNED; }

inline void __syncthreads() { shim::wait(shim::AT_BARRIER); }

inline double __shfl_up_sync(unsigned, double value, unsigned distance) {
    shim::lanes[threadIdx.x] = value;
    shim::wait(shim::AT_SHUFFLE);
    if (threadIdx.x % shim::WARP >= distance) value = shim::lanes[threadIdx.x - distance];
    shim::wait(shim::AT_SHUFFLE);
    return value;
}
