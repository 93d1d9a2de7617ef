// Add a float32 partial product into a float64 total, (rows, width), both in row order.
//
// The partial product has `layers` such matrices, `gap` values apart, each with rows `stride`
// apart. Two layers are the products with the high and with the low part of a thin matrix.

typedef long long Index;

// Grid: (any number of rows at a time, tiles of columns).
extern "C" __global__ void accumulate(double* __restrict__ total, Index rows, Index width,
                                      const float* __restrict__ partial, Index stride,
                                      Index layers, Index gap) {
    const Index column = (Index)blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    for (Index row = blockIdx.x; row < rows; row += gridDim.x) {
        double sum = total[row * width + column];
        for (Index layer = 0; layer < layers; ++layer)
            sum += partial[layer * gap + row * stride + column];
        total[row * width + column] = sum;
    }
}
