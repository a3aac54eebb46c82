#include "kernel_support.cuh"
#include "rms_norm.h"

namespace wheelgrid_ops {

// One block a row.
template <typename T>
__global__ void rms_norm_kernel(const T* x, const T* weight, T* out, int64_t rows, int64_t columns,
                                float epsilon) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t start = row * columns;
    Wide<T> squares = 0;
    for (int64_t column = threadIdx.x; column < columns; column += kBlockSize) {
      const Wide<T> value = widen(x[start + column]);
      squares += value * value;
    }
    const Wide<T> scale = inverse_rms(block_sum(squares), columns, epsilon);
    for (int64_t column = threadIdx.x; column < columns; column += kBlockSize) {
      out[start + column] = T(widen(x[start + column]) * scale * widen(weight[column]));
    }
  }
}

// One block a row. Leaves each row's inverse RMS in `scales`, for the weight's gradient.
template <typename T>
__global__ void rms_norm_x_grad_kernel(const T* x, const T* weight, const T* out_grad, T* x_grad,
                                       Wide<T>* scales, int64_t rows, int64_t columns, float epsilon) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t start = row * columns;
    Wide<T> squares = 0;
    Wide<T> products = 0;
    for (int64_t column = threadIdx.x; column < columns; column += kBlockSize) {
      const Wide<T> value = widen(x[start + column]);
      squares += value * value;
      products += widen(out_grad[start + column]) * widen(weight[column]) * value;
    }
    const Wide<T> scale = inverse_rms(block_sum(squares), columns, epsilon);
    const Wide<T> mean_product = block_sum(products) / Wide<T>(columns);
    if (threadIdx.x == 0) scales[row] = scale;
    for (int64_t column = threadIdx.x; column < columns; column += kBlockSize) {
      const int64_t i = start + column;
      x_grad[i] =
          T(rms_norm_x_grad(widen(x[i]), widen(weight[column]), widen(out_grad[i]), scale, mean_product));
    }
  }
}

constexpr int kTileRows = 16;

// A block sums kWarpSize columns down all rows. With no atomics, the result is the same on every run.
template <typename T>
__global__ void rms_norm_weight_grad_kernel(const T* x, const T* out_grad, const Wide<T>* scales,
                                            T* weight_grad, int64_t rows, int64_t columns) {
  __shared__ Wide<T> partial_sums[kTileRows][kWarpSize];
  for (int64_t first = int64_t{blockIdx.x} * kWarpSize; first < columns; first += grid_threads()) {
    const int64_t column = first + threadIdx.x;
    Wide<T> sum = 0;
    if (column < columns) {
      for (int64_t row = threadIdx.y; row < rows; row += kTileRows) {
        const int64_t i = row * columns + column;
        sum += scales[row] * widen(x[i]) * widen(out_grad[i]);
      }
    }
    partial_sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && column < columns) {
      for (int part = 1; part < kTileRows; ++part) sum += partial_sums[part][threadIdx.x];
      weight_grad[column] = T(sum);
    }
    __syncthreads();
  }
}

}  // namespace wheelgrid_ops

using namespace wheelgrid_ops;

cudaError_t ops_rms_norm(OpsDtype dtype, const void* x, const void* weight, void* out, int64_t rows,
                         int64_t columns, float epsilon, cudaStream_t stream) {
  if (rows == 0 || columns == 0) return cudaSuccess;
  return launch_for(dtype, [&](auto element) {
    using T = decltype(element);
    rms_norm_kernel<T><<<blocks_for(rows, 1), kBlockSize, 0, stream>>>(
        static_cast<const T*>(x), static_cast<const T*>(weight), static_cast<T*>(out), rows, columns, epsilon);
  });
}

cudaError_t ops_rms_norm_grad(OpsDtype dtype, const void* x, const void* weight, const void* out_grad,
                              void* x_grad, void* weight_grad, void* workspace, int64_t rows, int64_t columns,
                              float epsilon, cudaStream_t stream) {
  if (columns == 0) return cudaSuccess;
  return launch_for(dtype, [&](auto element) {
    using T = decltype(element);
    auto* scales = static_cast<Wide<T>*>(workspace);
    if (rows > 0) {
      rms_norm_x_grad_kernel<T><<<blocks_for(rows, 1), kBlockSize, 0, stream>>>(
          static_cast<const T*>(x), static_cast<const T*>(weight), static_cast<const T*>(out_grad),
          static_cast<T*>(x_grad), scales, rows, columns, epsilon);
    }
    // With no rows this still runs, and writes zeros.
    const dim3 tile(kWarpSize, kTileRows);
    rms_norm_weight_grad_kernel<T><<<blocks_for(columns, kWarpSize), tile, 0, stream>>>(
        static_cast<const T*>(x), static_cast<const T*>(out_grad), scales, static_cast<T*>(weight_grad), rows,
        columns);
  });
}
