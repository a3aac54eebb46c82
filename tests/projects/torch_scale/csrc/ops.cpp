#include <Python.h>

#include <ATen/core/Tensor.h>
#include <torch/library.h>
#include <torch/version.h>

void double_on_gpu(float *x, int64_t count);

void double_in_place(const at::Tensor &x) {
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  float *data = x.data_ptr<float>();
  if (x.is_cuda()) return double_on_gpu(data, x.numel());
  for (int64_t i = 0; i < x.numel(); ++i) data[i] *= 2;
}

TORCH_LIBRARY(scale, library) { library.def("double_(Tensor(a!) x) -> ()", &double_in_place); }

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
  PyObject *module = PyModule_Create(&definition);
  if (module) PyModule_AddStringConstant(module, "torch_version", TORCH_VERSION);
  return module;
}
