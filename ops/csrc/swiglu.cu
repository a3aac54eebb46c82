#include "kernel_support.cuh"
#include "swiglu.h"

namespace wheelgrid_ops {

template <typename T>
__global__ void swiglu_kernel(const T* gate, const T* value, T* out, int64_t count) {
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
    out[i] = T(swiglu(widen(gate[i]), widen(value[i])));
  }
}

template <typename T>
__global__ void swiglu_grad_kernel(const T* gate, const T* value, const T* out_grad, T* gate_grad,
                                   T* value_grad, int64_t count) {
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
    const auto grad = swiglu_grad(widen(gate[i]), widen(value[i]), widen(out_grad[i]));
    gate_grad[i] = T(grad.gate);
    value_grad[i] = T(grad.value);
  }
}

}  // namespace wheelgrid_ops

using namespace wheelgrid_ops;

cudaError_t ops_swiglu(OpsDtype dtype, const void* gate, const void* value, void* out, int64_t count,
                       cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  return launch_for(dtype, [&](auto element) {
    using T = decltype(element);
    swiglu_kernel<T><<<blocks_for(count, kBlockSize), kBlockSize, 0, stream>>>(
        static_cast<const T*>(gate), static_cast<const T*>(value), static_cast<T*>(out), count);
  });
}

cudaError_t ops_swiglu_grad(OpsDtype dtype, const void* gate, const void* value, const void* out_grad,
                            void* gate_grad, void* value_grad, int64_t count, cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  return launch_for(dtype, [&](auto element) {
    using T = decltype(element);
    swiglu_grad_kernel<T><<<blocks_for(count, kBlockSize), kBlockSize, 0, stream>>>(
        static_cast<const T*>(gate), static_cast<const T*>(value), static_cast<const T*>(out_grad),
        static_cast<T*>(gate_grad), static_cast<T*>(value_grad), count);
  });
}
