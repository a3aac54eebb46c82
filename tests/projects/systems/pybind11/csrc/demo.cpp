#include <pybind11/pybind11.h>

#include "answer.h"

PYBIND11_MODULE(demo, module) { module.def("answer", [] { return ANSWER; }); }
