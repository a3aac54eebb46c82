// Takes Paddle tensors to the CPU kernel or the CUDA launcher, by their device and type.
#pragma once

// Not paddle/extension.h, which also needs Python.h and the cuBLAS and cuDNN headers.
#include "paddle/phi/api/all.h"

#include "launchers.h"

namespace wheelgrid_ops {

using paddle::Tensor;

// An empty tensor may have no storage, and then data() throws.
template <typename T = void>
const T* input(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : static_cast<const T*>(tensor.data());
}

template <typename T = void>
T* output(Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : static_cast<T*>(tensor.data());
}

inline Tensor allocate_like(const Tensor& tensor) {
  return paddle::empty(tensor.shape(), tensor.dtype(), tensor.place());
}

inline void check_alike(const char* names, const Tensor& first, const Tensor& second) {
  PD_CHECK(first.dtype() == second.dtype(), names, " must have the same dtype, not ", first.dtype(), " and ",
           second.dtype());
  PD_CHECK(first.place() == second.place(), names, " must be on the same device");
}

inline void check_cuda(cudaError_t status) {
  PD_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_));
    if (previous_ != device_) check_cuda(cudaSetDevice(device_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

// CPU Paddle declares Tensor::stream and does not define it. The discarded branch is checked but not linked.
// Paddle's builder defines PADDLE_WITH_CUDA for CPU Paddle too, so setup.py defines a macro that tells.
inline cudaStream_t stream_of(const Tensor& tensor) {
  if constexpr (OPS_PADDLE_HAS_CUDA) {
    return tensor.stream();
  } else {
    PD_THROW("wheelgrid_ops was built against CPU Paddle; build it against paddlepaddle-gpu for GPU tensors");
  }
}

inline OpsDtype gpu_dtype(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case paddle::DataType::FLOAT32: return kOpsFloat32;
    case paddle::DataType::FLOAT64: return kOpsFloat64;
    case paddle::DataType::FLOAT16: return kOpsFloat16;
    case paddle::DataType::BFLOAT16: return kOpsBfloat16;
    default: PD_THROW("the GPU kernels take float16, bfloat16, float32 or float64, not ", tensor.dtype());
  }
}

// Calls on_cpu with a value of the element type, or on_gpu with the type's code and Paddle's stream.
template <typename OnCpu, typename OnGpu>
void dispatch(const Tensor& tensor, OnCpu on_cpu, OnGpu on_gpu) {
  if (tensor.is_gpu()) {
    const DeviceGuard guard(tensor.place().GetDeviceId());
    check_cuda(on_gpu(gpu_dtype(tensor), stream_of(tensor)));
    return;
  }
  PD_CHECK(tensor.is_cpu(), "tensors must be on the CPU or a CUDA device");
  switch (tensor.dtype()) {
    case paddle::DataType::FLOAT32: return on_cpu(float{});
    case paddle::DataType::FLOAT64: return on_cpu(double{});
    default: PD_THROW("the CPU kernels take float32 or float64, not ", tensor.dtype());
  }
}

}  // namespace wheelgrid_ops
