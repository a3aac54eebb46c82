#include <Python.h>

#include "answer.h"

#ifndef SOURCE_PATH_SIZE
#define SOURCE_PATH_SIZE 0
#endif

/* Its code depends on which overflow flags Python passes on. */
int wraps_around(const char *start, size_t size) { return start + size < start; }

static PyObject *answer(PyObject *module, PyObject *unused) { return PyLong_FromLong(ANSWER); }
static PyObject *file(PyObject *module, PyObject *unused) { return PyUnicode_FromString(__FILE__ + SOURCE_PATH_SIZE); }

static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, NULL}, {"file", file, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "demo", NULL, -1, methods};

PyMODINIT_FUNC PyInit_demo(void) { return PyModule_Create(&definition); }
