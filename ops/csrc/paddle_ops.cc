// Registers the operators with Paddle. They share a file because Paddle's headers are slow to compile.
#include <cstdint>
#include <string>
#include <vector>

#include "dispatch.h"
#include "rms_norm.h"
#include "rotary.h"
#include "swiglu.h"

namespace wheelgrid_ops {

using Shape = std::vector<int64_t>;
using paddle::DataType;

// Static graphs ask for the output's shape and type. Here they are always those of the first input.
std::vector<Shape> shape_from_two(const Shape& first, const Shape&) { return {first}; }
std::vector<Shape> shape_from_three(const Shape& first, const Shape&, const Shape&) { return {first}; }
std::vector<DataType> dtype_from_two(DataType first, DataType) { return {first}; }
std::vector<DataType> dtype_from_three(DataType first, DataType, DataType) { return {first}; }

std::string describe(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

int64_t count_rows(const Tensor& x) {
  const int64_t columns = x.shape().back();
  return columns == 0 ? 0 : x.numel() / columns;
}

std::vector<Tensor> rms_norm_forward(const Tensor& x, const Tensor& weight, float epsilon) {
  check_alike("rms_norm: x and weight", x, weight);
  PD_CHECK(!x.shape().empty(), "rms_norm: x must have at least one dimension");
  const int64_t rows = count_rows(x);
  const int64_t columns = x.shape().back();
  PD_CHECK(weight.shape() == Shape{columns}, "rms_norm: weight must have shape [", columns, "], not ",
           describe(weight.shape()));
  PD_CHECK(epsilon >= 0, "rms_norm: epsilon must be 0 or more, not ", epsilon);
  Tensor out = allocate_like(x);
  dispatch(
      x,
      [&](auto element) {
        using T = decltype(element);
        rms_norm_cpu(input<T>(x), input<T>(weight), output<T>(out), rows, columns, epsilon);
      },
      [&](OpsDtype dtype, cudaStream_t stream) {
        return ops_rms_norm(dtype, input(x), input(weight), output(out), rows, columns, epsilon, stream);
      });
  return {out};
}

std::vector<Tensor> rms_norm_backward(const Tensor& x, const Tensor& weight, const Tensor& out_grad,
                                      float epsilon) {
  check_alike("rms_norm: x and the output's gradient", x, out_grad);
  const int64_t rows = count_rows(x);
  const int64_t columns = x.shape().back();
  Tensor x_grad = allocate_like(x);
  Tensor weight_grad = allocate_like(weight);
  dispatch(
      x,
      [&](auto element) {
        using T = decltype(element);
        rms_norm_grad_cpu(input<T>(x), input<T>(weight), input<T>(out_grad), output<T>(x_grad),
                          output<T>(weight_grad), rows, columns, epsilon);
      },
      [&](OpsDtype dtype, cudaStream_t stream) {
        // Paddle's allocator reuses memory in stream order, so this may be freed before the kernels run.
        Tensor workspace = paddle::empty(Shape{rows}, DataType::FLOAT64, x.place());
        return ops_rms_norm_grad(dtype, input(x), input(weight), input(out_grad), output(x_grad),
                                 output(weight_grad), output(workspace), rows, columns, epsilon, stream);
      });
  return {x_grad, weight_grad};
}

std::vector<Tensor> swiglu_forward(const Tensor& gate, const Tensor& value) {
  check_alike("swiglu: gate and value", gate, value);
  PD_CHECK(gate.shape() == value.shape(), "swiglu: gate and value must have the same shape, not ",
           describe(gate.shape()), " and ", describe(value.shape()));
  Tensor out = allocate_like(gate);
  dispatch(
      gate,
      [&](auto element) {
        using T = decltype(element);
        swiglu_cpu(input<T>(gate), input<T>(value), output<T>(out), gate.numel());
      },
      [&](OpsDtype dtype, cudaStream_t stream) {
        return ops_swiglu(dtype, input(gate), input(value), output(out), gate.numel(), stream);
      });
  return {out};
}

std::vector<Tensor> swiglu_backward(const Tensor& gate, const Tensor& value, const Tensor& out_grad) {
  check_alike("swiglu: gate and the output's gradient", gate, out_grad);
  Tensor gate_grad = allocate_like(gate);
  Tensor value_grad = allocate_like(value);
  dispatch(
      gate,
      [&](auto element) {
        using T = decltype(element);
        swiglu_grad_cpu(input<T>(gate), input<T>(value), input<T>(out_grad), output<T>(gate_grad),
                        output<T>(value_grad), gate.numel());
      },
      [&](OpsDtype dtype, cudaStream_t stream) {
        return ops_swiglu_grad(dtype, input(gate), input(value), input(out_grad), output(gate_grad),
                               output(value_grad), gate.numel(), stream);
      });
  return {gate_grad, value_grad};
}

Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, bool inverse) {
  check_alike("rotary_embedding: x and cos", x, cos);
  check_alike("rotary_embedding: x and sin", x, sin);
  const Shape shape = x.shape();
  PD_CHECK(shape.size() == 4, "rotary_embedding: x must be [batch, positions, heads, head_size], not ",
           describe(x.shape()));
  const Rotation rotation{shape[0], shape[1], shape[2], shape[3], interleaved, inverse};
  PD_CHECK(rotation.head_size % 2 == 0, "rotary_embedding: head_size must be even, not ", rotation.head_size);
  const Shape table{rotation.positions, rotation.head_size / 2};
  PD_CHECK(cos.shape() == table && sin.shape() == table, "rotary_embedding: cos and sin must have shape ",
           describe(table), ", not ", describe(cos.shape()), " and ", describe(sin.shape()));
  Tensor out = allocate_like(x);
  dispatch(
      x,
      [&](auto element) {
        using T = decltype(element);
        rotary_cpu(input<T>(x), input<T>(cos), input<T>(sin), output<T>(out), rotation);
      },
      [&](OpsDtype dtype, cudaStream_t stream) {
        return ops_rotary(dtype, input(x), input(cos), input(sin), output(out), rotation.batch,
                          rotation.positions, rotation.heads, rotation.head_size, interleaved, inverse, stream);
      });
  return out;
}

std::vector<Tensor> rotary_forward(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return {rotate(x, cos, sin, interleaved, /*inverse=*/false)};
}

std::vector<Tensor> rotary_backward(const Tensor& out_grad, const Tensor& cos, const Tensor& sin,
                                    bool interleaved) {
  return {rotate(out_grad, cos, sin, interleaved, /*inverse=*/true)};
}

}  // namespace wheelgrid_ops

using namespace wheelgrid_ops;

// Operator names are global in a process, and Paddle has its own rms_norm and swiglu.
PD_BUILD_OP(wheelgrid_rms_norm)
    .Inputs({"X", "Weight"})
    .Outputs({"Out"})
    .Attrs({"epsilon: float"})
    .SetKernelFn(PD_KERNEL(rms_norm_forward))
    .SetInferShapeFn(PD_INFER_SHAPE(shape_from_two))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtype_from_two));

PD_BUILD_GRAD_OP(wheelgrid_rms_norm)
    .Inputs({"X", "Weight", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight")})
    .Attrs({"epsilon: float"})
    .SetKernelFn(PD_KERNEL(rms_norm_backward));

PD_BUILD_OP(wheelgrid_swiglu)
    .Inputs({"Gate", "Value"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(swiglu_forward))
    .SetInferShapeFn(PD_INFER_SHAPE(shape_from_two))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtype_from_two));

PD_BUILD_GRAD_OP(wheelgrid_swiglu)
    .Inputs({"Gate", "Value", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Gate"), paddle::Grad("Value")})
    .SetKernelFn(PD_KERNEL(swiglu_backward));

PD_BUILD_OP(wheelgrid_rotary_embedding)
    .Inputs({"X", "Cos", "Sin"})
    .Outputs({"Out"})
    .Attrs({"interleaved: bool"})
    .SetKernelFn(PD_KERNEL(rotary_forward))
    .SetInferShapeFn(PD_INFER_SHAPE(shape_from_three))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtype_from_three));

// X is not an input, so that Paddle need not keep it; its gradient's shape must then be stated.
PD_BUILD_GRAD_OP(wheelgrid_rotary_embedding)
    .Inputs({paddle::Grad("Out"), "Cos", "Sin"})
    .Outputs({paddle::Grad("X")})
    .Attrs({"interleaved: bool"})
    .SetKernelFn(PD_KERNEL(rotary_backward))
    .SetInferShapeFn(PD_INFER_SHAPE(shape_from_three))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtype_from_three));
