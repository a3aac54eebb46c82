#include <torch/extension.h>

torch::Tensor linear_cuda(const torch::Tensor& x, const torch::Tensor& weight, const torch::Tensor& bias, int act);

torch::Tensor linear(const torch::Tensor& x, const torch::Tensor& weight, const torch::Tensor& bias,
                     const std::string& activation) {
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && x.size(1) == weight.size(1), "x and weight do not fit");
  TORCH_CHECK(activation == "relu" || activation == "gelu" || activation == "silu", "unknown activation");
  const int act = activation == "relu" ? 0 : activation == "gelu" ? 1 : 2;
  if (x.is_cuda()) return linear_cuda(x.contiguous(), weight.contiguous(), bias.contiguous(), act);
  const auto y = torch::linear(x, weight, bias);
  return act == 0 ? torch::relu(y) : act == 1 ? torch::gelu(y) : torch::silu(y);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("linear", &linear, "activation(x @ weight.T + bias)", py::arg("x"), py::arg("weight"), py::arg("bias"),
        py::arg("activation"));
}
