#pragma once

#include "arguments.h"

PyObject *score_experts(PyObject *module, PyObject *args);
PyObject *choose_experts(PyObject *module, PyObject *args);
