// SwiGLU: out = gate * sigmoid(gate) * value. The maths, and the CPU kernels.
#pragma once

#include <cmath>
#include <cstdint>

#include "host_device.h"

namespace wheelgrid_ops {

// For a very negative gate exp gives infinity, and the quotient is the right limit, 0.
template <typename T>
HOST_DEVICE T sigmoid(T gate) {
  return T(1) / (T(1) + std::exp(-gate));
}

template <typename T>
HOST_DEVICE T swiglu(T gate, T value) {
  return gate * sigmoid(gate) * value;
}

template <typename T>
struct SwigluGrad {
  T gate;
  T value;
};

template <typename T>
HOST_DEVICE SwigluGrad<T> swiglu_grad(T gate, T value, T out_grad) {
  const T opening = sigmoid(gate);
  return {out_grad * value * opening * (T(1) + gate * (T(1) - opening)), out_grad * gate * opening};
}

template <typename T>
void swiglu_cpu(const T* gate, const T* value, T* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = swiglu(gate[i], value[i]);
}

template <typename T>
void swiglu_grad_cpu(const T* gate, const T* value, const T* out_grad, T* gate_grad, T* value_grad,
                     int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto grad = swiglu_grad(gate[i], value[i], out_grad[i]);
    gate_grad[i] = grad.gate;
    value_grad[i] = grad.value;
  }
}

}  // namespace wheelgrid_ops
