#include <Python.h>

int answer(void);

static PyObject *py_answer(PyObject *module, PyObject *unused) { return PyLong_FromLong(answer()); }

static PyMethodDef methods[] = {{"answer", py_answer, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
