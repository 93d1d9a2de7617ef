// One pass over a block of rows: decode, shift, mask, sum, and split for the tensor cores.
//
// A value x = raw - shift is written as two bfloat16 numbers, high = round(x) and
// low = round(x - high). An output row is [high | low], each half padded with zeros to `padded`
// columns, a multiple of 8. Nothing is included, so NVRTC needs no header files.

typedef long long Index;
typedef unsigned short Bits;

constexpr int LANES = 32;  // a warp covers 256 adjacent columns of one row
constexpr int WARPS = 8;
constexpr int PACK = 8;    // columns of one thread: 16 bytes of bfloat16
constexpr int STRIP = 128; // rows of one thread block; STRIP_ROWS in gpu.py
constexpr int DEPTH = 4;   // rows that a thread loads before it uses one, to hide the latency

template <class T> struct alignas(16) Pack { T at[PACK]; };

struct Bfloat16 {
    typedef Bits Raw;
    static __device__ __forceinline__ float decode(Raw raw) {
        return __uint_as_float((unsigned)raw << 16);
    }
};

struct Float16 {
    typedef Bits Raw;
    static __device__ __forceinline__ float decode(Raw raw) {
        const unsigned size = raw & 0x7fffu, sign = (unsigned)(raw & 0x8000u) << 16;
        // CuPy flushes float32 subnormals, so those of float16 are built from their integer.
        const unsigned bits = size < 0x0400u   ? __float_as_uint((float)size * 5.9604644775390625e-8f)
                              : size < 0x7c00u ? (size << 13) + ((127u - 15u) << 23)
                                               : (size << 13) | 0x7f800000u;
        return __uint_as_float(sign | bits);
    }
};

struct Float32 {
    typedef float Raw;
    static __device__ __forceinline__ float decode(Raw raw) { return raw; }
};

// The bits of the nearest bfloat16, as a float32. Ties go away from zero, which takes two
// instructions; the low part takes up whatever the high part's rounding leaves.
__device__ __forceinline__ unsigned rounded(float x) {
    return (__float_as_uint(x) + 0x8000u) & 0xffff0000u;
}

template <class Raw>
__device__ __forceinline__ Pack<Raw> load(const Raw* from, int count, bool aligned) {
    if (aligned && count == PACK) return *reinterpret_cast<const Pack<Raw>*>(from);
    Pack<Raw> pack;
#pragma unroll
    for (int j = 0; j < PACK; ++j) pack.at[j] = j < count ? from[j] : Raw(0);
    return pack;
}

// Grid: (strips of rows, tiles of 256 columns). `partial` is (strips, 2, width): each strip's
// column sums and sums of squares. `shift`, `skip` and `partial` may be null.
template <class Format>
__device__ __forceinline__ void prepare(
    const typename Format::Raw* __restrict__ raw, Index rows, Index width, Index stride,
    const float* __restrict__ shift, const unsigned char* __restrict__ skip,
    Bits* __restrict__ split, Index padded, double* __restrict__ partial) {
    typedef typename Format::Raw Raw;
    const int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    const Index tile = (Index)blockIdx.y * LANES * PACK, column = tile + lane * PACK;
    const int count = column >= width ? 0 : width - column < PACK ? (int)(width - column) : PACK;
    const bool aligned = ((unsigned long long)raw | (unsigned long long)stride * sizeof(Raw)) % 16 == 0;

    float origin[PACK], sum[PACK], square[PACK];
#pragma unroll
    for (int j = 0; j < PACK; ++j) {
        origin[j] = shift && j < count ? shift[column + j] : 0.0f;
        sum[j] = square[j] = 0.0f;
    }

    for (int step = warp; step < STRIP && count > 0; step += WARPS * DEPTH) {
        const Index first = (Index)blockIdx.x * STRIP + step;
        Pack<Raw> packs[DEPTH];
        bool kept[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const Index row = first + i * WARPS < rows ? first + i * WARPS : rows - 1;
            packs[i] = load(raw + row * stride + column, count, aligned);
            kept[i] = !(skip && skip[row]);
        }
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const Index row = first + i * WARPS;
            if (row >= rows) break;
            unsigned high[PACK], low[PACK];
#pragma unroll
            for (int j = 0; j < PACK; ++j) {
                const float x = kept[i] ? Format::decode(packs[i].at[j]) - origin[j] : 0.0f;
                sum[j] += x;
                square[j] += x * x;
                high[j] = rounded(x);
                low[j] = rounded(x - __uint_as_float(high[j]));
            }
            uint4* to = reinterpret_cast<uint4*>(split + row * 2 * padded + column);
            to[0] = make_uint4(high[0] >> 16 | high[1], high[2] >> 16 | high[3],
                               high[4] >> 16 | high[5], high[6] >> 16 | high[7]);
            to[padded / PACK] = make_uint4(low[0] >> 16 | low[1], low[2] >> 16 | low[3],
                                           low[4] >> 16 | low[5], low[6] >> 16 | low[7]);
        }
    }
    if (!partial) return;

    // A thread's 16 terms were summed in float32. From here on sums are float64, and in a fixed
    // order, without atomics: a run gives the same bits each time.
    __shared__ float staged[2][WARPS][PACK][LANES + 4];
#pragma unroll
    for (int j = 0; j < PACK; ++j) {
        staged[0][warp][j][lane] = sum[j];
        staged[1][warp][j][lane] = square[j];
    }
    __syncthreads();
    if (tile + threadIdx.x >= width) return;
    for (int kind = 0; kind < 2; ++kind) {
        double total = 0.0;
        for (int w = 0; w < WARPS; ++w) total += staged[kind][w][threadIdx.x % PACK][threadIdx.x / PACK];
        partial[((Index)blockIdx.x * 2 + kind) * width + tile + threadIdx.x] = total;
    }
}

#define PREPARE(name, Format)                                                                  \
    extern "C" __global__ void __launch_bounds__(LANES * WARPS) name(                          \
        const Format::Raw* raw, Index rows, Index width, Index stride, const float* shift,     \
        const unsigned char* skip, Bits* split, Index padded, double* partial) {               \
        prepare<Format>(raw, rows, width, stride, shift, skip, split, padded, partial);        \
    }

PREPARE(prepare_bfloat16, Bfloat16)
PREPARE(prepare_float16, Float16)
PREPARE(prepare_float32, Float32)
