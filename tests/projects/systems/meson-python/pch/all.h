#include <Python.h>

#include "answer.h"
