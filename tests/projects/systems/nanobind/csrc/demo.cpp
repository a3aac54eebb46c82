#include <nanobind/nanobind.h>

#include "answer.h"

NB_MODULE(demo, module) { module.def("answer", [] { return ANSWER; }); }
