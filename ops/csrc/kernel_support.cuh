// What every CUDA kernel needs: element types, grid sizes and a block-wide sum.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "launchers.h"

namespace wheelgrid_ops {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 256;
// Enough blocks to fill a GPU. Kernels stride over the rest, so no size overflows the grid.
constexpr int64_t kMaxBlocks = 8192;

// 16-bit values are computed in float and rounded once, when they are stored.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
__device__ Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

inline unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>(std::min((count + per_block - 1) / per_block, kMaxBlocks));
}

__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

// Every thread of a block of kBlockSize must call this, and each gets the total.
template <typename T>
__device__ T block_sum(T value) {
  __shared__ T warp_sums[kBlockSize / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  T total = 0;
  for (int warp = 0; warp < kBlockSize / kWarpSize; ++warp) total += warp_sums[warp];
  __syncthreads();  // The next call writes warp_sums again.
  return total;
}

// Calls `launch` with a value of the element type, and reports whether its kernels were queued.
template <typename Launch>
cudaError_t launch_for(OpsDtype dtype, Launch launch) {
  cudaGetLastError();  // Forget an earlier call's error, which would be taken for this launch's.
  switch (dtype) {
    case kOpsFloat32: launch(float{}); break;
    case kOpsFloat64: launch(double{}); break;
    case kOpsFloat16: launch(__half{}); break;
    case kOpsBfloat16: launch(__nv_bfloat16{}); break;
    default: return cudaErrorInvalidValue;
  }
  return cudaGetLastError();
}

}  // namespace wheelgrid_ops
