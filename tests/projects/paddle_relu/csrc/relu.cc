#include "paddle/extension.h"

std::vector<paddle::Tensor> relu(const paddle::Tensor& x) {
  paddle::Tensor out = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) out.data<float>()[i] = std::max(x.data<float>()[i], 0.0f);
  return {out};
}

PD_BUILD_OP(plain_relu).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(relu));
