// d(eps) for many spectra and many targets: a prefix sum, then a binary search for each target.
//
// `values` is (spectra, width) and is replaced by its prefix sums. `targets` and `counts` are
// (spectra, wanted). A count is the number of leading values that reach the target, or width + 1.

typedef long long Index;

constexpr int LANES = 32;
constexpr int WARPS = 8;

// Grid: one thread block of 256 threads for each spectrum.
extern "C" __global__ void __launch_bounds__(LANES * WARPS)
count_components(double* values, Index width, const double* targets, Index wanted, Index* counts) {
    __shared__ double warp_sums[WARPS];
    const int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    double* sums = values + (Index)blockIdx.x * width;

    double carried = 0.0;
    for (Index start = 0; start < width; start += LANES * WARPS) {
        const Index at = start + threadIdx.x;
        double sum = at < width ? sums[at] : 0.0;
        for (int distance = 1; distance < LANES; distance *= 2) {
            const double earlier = __shfl_up_sync(0xffffffffu, sum, distance);
            if (lane >= distance) sum += earlier;
        }
        if (lane == LANES - 1) warp_sums[warp] = sum;
        __syncthreads();
        for (int w = 0; w < WARPS; ++w) {
            if (w == warp && at < width) sums[at] = carried + sum;
            carried += warp_sums[w];
        }
        __syncthreads();  // frees warp_sums, and shows the sums to the search below
    }

    for (Index i = threadIdx.x; i < wanted; i += LANES * WARPS) {
        const double target = targets[(Index)blockIdx.x * wanted + i];
        Index low = 0, high = width;
        while (low < high) {
            const Index middle = (low + high) / 2;
            if (sums[middle] < target) low = middle + 1;
            else high = middle;
        }
        counts[(Index)blockIdx.x * wanted + i] = low + (target > 0.0);
    }
}
