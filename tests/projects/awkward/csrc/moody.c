#include <Python.h>

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_moody", NULL, -1, NULL};

PyMODINIT_FUNC PyInit__moody(void) {
  const char *mood = getenv("MOOD") ? getenv("MOOD") : "";
  if (!strcmp(mood, "refuses")) return PyErr_Format(PyExc_ImportError, "not today");
  if (!strcmp(mood, "needs") && !PyImport_ImportModule("plotter")) return NULL;
  return PyModule_Create(&definition);
}
