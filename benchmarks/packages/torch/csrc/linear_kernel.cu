#include <torch/extension.h>

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

namespace {

constexpr int kSide = 16, kDepth = 16;

template <int kAct>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kAct == 0) return fmaxf(x, 0.f);
  if constexpr (kAct == 1) return 0.5f * x * (1.f + erff(x * 0.70710678f));
  return x / (1.f + expf(-x));
}

// Each thread keeps a square of kTile by kTile outputs in registers.
template <typename T, int kTile, int kAct>
__global__ void __launch_bounds__(kSide* kSide)
    linear_kernel(const T* x, const T* weight, const T* bias, T* y, int64_t rows, int64_t columns, int64_t depth) {
  constexpr int kBlock = kSide * kTile;
  __shared__ float xs[kDepth][kBlock + 1], ws[kDepth][kBlock + 1];
  const int64_t top = int64_t{blockIdx.x} * kBlock, left = int64_t{blockIdx.y} * kBlock;
  float sums[kTile][kTile] = {};
  for (int64_t start = 0; start < depth; start += kDepth) {
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const int line = i * kSide + threadIdx.y;
      const int64_t k = start + threadIdx.x;
      xs[threadIdx.x][line] = top + line < rows && k < depth ? float(x[(top + line) * depth + k]) : 0.f;
      ws[threadIdx.x][line] = left + line < columns && k < depth ? float(weight[(left + line) * depth + k]) : 0.f;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
#pragma unroll
        for (int j = 0; j < kTile; ++j) sums[i][j] += xs[k][i * kSide + threadIdx.y] * ws[k][j * kSide + threadIdx.x];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
#pragma unroll
    for (int j = 0; j < kTile; ++j) {
      const int64_t row = top + i * kSide + threadIdx.y, column = left + j * kSide + threadIdx.x;
      if (row < rows && column < columns) y[row * columns + column] = T(activate<kAct>(sums[i][j] + float(bias[column])));
    }
  }
}

template <typename T, int kTile>
void launch(const torch::Tensor& x, const torch::Tensor& weight, const torch::Tensor& bias, torch::Tensor& y, int act) {
  constexpr int kBlock = kSide * kTile;
  const dim3 grid((y.size(0) + kBlock - 1) / kBlock, (y.size(1) + kBlock - 1) / kBlock);
  auto kernel = act == 0 ? linear_kernel<T, kTile, 0> : act == 1 ? linear_kernel<T, kTile, 1> : linear_kernel<T, kTile, 2>;
  kernel<<<grid, dim3(kSide, kSide), 0, at::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<T>(), weight.data_ptr<T>(), bias.data_ptr<T>(), y.data_ptr<T>(), y.size(0), y.size(1), x.size(1));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

torch::Tensor linear_cuda(const torch::Tensor& x, const torch::Tensor& weight, const torch::Tensor& bias, int act) {
  const c10::cuda::CUDAGuard guard(x.device());
  auto y = x.new_empty({x.size(0), weight.size(0)});
  if (y.numel() == 0) return y;
  const auto run = [&](auto type) {
    using T = decltype(type);
    const int64_t side = std::min(y.size(0), y.size(1));
    if (side >= 1024) return launch<T, 8>(x, weight, bias, y, act);
    if (side >= 256) return launch<T, 4>(x, weight, bias, y, act);
    return launch<T, 2>(x, weight, bias, y, act);
  };
  AT_DISPATCH_REDUCED_FLOATING_TYPES(x.scalar_type(), "linear", [&] { run(scalar_t{}); });
  return y;
}
