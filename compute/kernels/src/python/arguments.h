/* Checked views of a call's Python arguments.
 *
 * The first failure sets a Python exception, and every later step of the call does nothing. So a
 * method can read all its arguments in a row, and check `failed` once at the end. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../kernels.h"

typedef struct Loan Loan;

typedef struct {
    Loan *loans; /* buffers and memory, held until call_end */
    bool failed;
} Call;

typedef struct {
    float *at;
    size_t size, shape[3];
} Floats;

typedef struct {
    const uint8_t *at;
    size_t size;
} Bytes;

/* Raises ValueError unless `condition` holds. True while the call has not failed. */
bool require(Call *call, bool condition, const char *message);

/* Releases what the call holds. Returns Python's None, or NULL if the call failed. */
PyObject *call_end(Call *call);

void *call_allocate(Call *call, size_t count, size_t size);

/* The items of a list or tuple. They stay valid until call_end, even if the list changes. */
PyObject **items_of(Call *call, PyObject *object, size_t *count);

/* A dense float32 array of 1 to 3 dimensions. */
Floats floats_in(Call *call, PyObject *object, int dimensions);
/* A dense float32 array of any shape, with `size` elements. */
const float *sized_in(Call *call, PyObject *object, size_t size);
float *sized_out(Call *call, PyObject *object, size_t size);

/* Float32 [rows, heads, width], dense in its last axis only. */
Heads heads_in(Call *call, PyObject *object, size_t *rows, size_t *heads);
Bytes bytes_in(Call *call, PyObject *object);
uint8_t *bytes_out(Call *call, PyObject *object);
/* Indices below `limit`. */
const intptr_t *indices_in(Call *call, PyObject *object, size_t limit, size_t *count);
intptr_t *indices_out(Call *call, PyObject *object, size_t *count);
size_t size_in(Call *call, PyObject *object);
/* A sequence of `size` Python numbers. */
const double *doubles_in(Call *call, PyObject *object, size_t size);

/* (kind, a, b, c) */
Activation activation_in(Call *call, PyObject *object);
/* (rows, cols, kind, scale kind, group) */
Form form_in(Call *call, PyObject *object);
/* A whole matrix, from a buffer for each plane. */
Planes planes_in(Call *call, PyObject *buffers, const Form *form);
/* `rows` rows of a matrix, from an offset into `slot` for each plane. */
Planes planes_at(Call *call, Bytes slot, PyObject *offsets, const Form *form, size_t first_row,
                 size_t rows);
/* A list of (slot, offsets, first row, rows). */
const Tile *tiles_in(Call *call, PyObject *object, const Form *form, size_t *count);
