#include <torch/extension.h>

torch::Tensor quick_gelu_cuda(const torch::Tensor &x);

torch::Tensor quick_gelu(const torch::Tensor &x) {
  TORCH_CHECK(x.is_floating_point(), "x must be a floating-point tensor");
  return x.is_cuda() ? quick_gelu_cuda(x.contiguous()) : x * torch::sigmoid(1.702 * x);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("quick_gelu", &quick_gelu, "x * sigmoid(1.702 x)"); }
