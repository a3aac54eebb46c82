#include "kernel_support.cuh"
#include "rotary.h"

namespace wheelgrid_ops {

template <typename T>
__global__ void rotary_kernel(const T* x, const T* cos, const T* sin, T* out, Rotation rotation) {
  const int64_t pairs = rotation.pairs();
  for (int64_t pair = grid_thread(); pair < pairs; pair += grid_threads()) {
    rotate_pair<Wide<T>>(x, cos, sin, out, rotation, pair);
  }
}

}  // namespace wheelgrid_ops

using namespace wheelgrid_ops;

cudaError_t ops_rotary(OpsDtype dtype, const void* x, const void* cos, const void* sin, void* out,
                       int64_t batch, int64_t positions, int64_t heads, int64_t head_size, bool interleaved,
                       bool inverse, cudaStream_t stream) {
  if (head_size % 2 != 0) return cudaErrorInvalidValue;
  const Rotation rotation{batch, positions, heads, head_size, interleaved, inverse};
  if (rotation.pairs() == 0) return cudaSuccess;
  return launch_for(dtype, [&](auto element) {
    using T = decltype(element);
    rotary_kernel<T><<<blocks_for(rotation.pairs(), kBlockSize), kBlockSize, 0, stream>>>(
        static_cast<const T*>(x), static_cast<const T*>(cos), static_cast<const T*>(sin), static_cast<T*>(out),
        rotation);
  });
}
