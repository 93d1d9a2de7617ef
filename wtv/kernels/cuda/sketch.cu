// Columns first..first + count of the random matrix, (width, count) in row order.
//
// Each entry comes from its own counter through SplitMix64, so no state is kept and the matrix
// can be extended. Backend.sketch gives the same bits on the CPU.

typedef long long Index;
typedef unsigned long long Word;

__device__ __forceinline__ Word mix(Word state) {
    state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9ull;
    state = (state ^ (state >> 27)) * 0x94d049bb133111ebull;
    return state ^ (state >> 31);
}

extern "C" __global__ void sketch(float* out, Index width, Index first, Index count, Word seed) {
    const Index at = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= width * count) return;
    const Word counter = (Word)(first + at % count) * (Word)width + (Word)(at / count);
    const Word bits = mix(mix(seed) + (counter + 1) * 0x9e3779b97f4a7c15ull);
    const int odd = 2 * (int)(bits >> 40) + 1 - (1 << 24);
    out[at] = (float)odd * 5.9604644775390625e-8f;  // 2^-24
}
