#include <Python.h>

int toolkit(void);

static PyObject *py_toolkit(PyObject *module, PyObject *unused) { return PyLong_FromLong(toolkit()); }

static PyMethodDef methods[] = {{"toolkit", py_toolkit, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", NULL, -1, methods};

PyMODINIT_FUNC PyInit_kernels(void) { return PyModule_Create(&definition); }
