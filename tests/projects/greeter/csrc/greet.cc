#include <Python.h>
#include <omp.h>

#include <filesystem>
#include <sstream>
#include <thread>

static PyObject *greet(PyObject *, PyObject *path) {
  const char *text = PyUnicode_AsUTF8(path);
  if (!text) return nullptr;
  std::ostringstream out;
  std::exception_ptr failure;
  std::thread([&] {
    try {
      out << "hello " << std::filesystem::canonical(text).filename().string() << " " << (omp_get_max_threads() > 0);
    } catch (...) {
      failure = std::current_exception();
    }
  }).join();
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::filesystem::filesystem_error &error) {
    return PyErr_Format(PyExc_OSError, "%s", error.what());
  }
  return PyUnicode_FromString(out.str().c_str());
}

static PyMethodDef methods[] = {{"greet", greet, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
