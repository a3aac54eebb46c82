#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "paddle/extension.h"

constexpr int kThreads = 256;

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
};

template <typename Op>
__device__ __forceinline__ float BlockReduce(float value, Op op) {
  __shared__ float partial[kThreads / 32];
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) value = op(value, __shfl_xor_sync(0xffffffff, value, offset));
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = partial[0];
#pragma unroll
  for (int warp = 1; warp < kThreads / 32; ++warp) value = op(value, partial[warp]);
  return value;
}

// Calls launch(T{}, packs) with the fewest packs of four for each thread that hold a row in registers.
template <typename Launch>
void DispatchRow(const paddle::Tensor& x, Launch launch) {
  const int64_t width = x.shape().back();
  PD_CHECK(width % 4 == 0 && width <= 64 * kThreads, "a row must be a multiple of 4 wide, and at most 16384");
  auto by_width = [&](auto type) {
    if (width <= 4 * kThreads) return launch(type, std::integral_constant<int, 1>{});
    if (width <= 8 * kThreads) return launch(type, std::integral_constant<int, 2>{});
    if (width <= 16 * kThreads) return launch(type, std::integral_constant<int, 4>{});
    if (width <= 32 * kThreads) return launch(type, std::integral_constant<int, 8>{});
    return launch(type, std::integral_constant<int, 16>{});
  };
  switch (x.dtype()) {
    case paddle::DataType::FLOAT32: return by_width(float{});
    case paddle::DataType::FLOAT16: return by_width(__half{});
    case paddle::DataType::BFLOAT16: return by_width(__nv_bfloat16{});
    default: PD_THROW("x must be float32, float16 or bfloat16");
  }
}
