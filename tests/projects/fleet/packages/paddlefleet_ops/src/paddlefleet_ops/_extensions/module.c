#include <Python.h>

long scale_on_cpu(long value);

static PyObject *scale(PyObject *module, PyObject *value) { return PyLong_FromLong(scale_on_cpu(PyLong_AsLong(value))); }

static PyObject *built_against(PyObject *module, PyObject *unused) { return PyUnicode_FromString(PADDLE_VERSION); }

static PyMethodDef methods[] = {
    {"scale", scale, METH_O, NULL}, {"built_against", built_against, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
