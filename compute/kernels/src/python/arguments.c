#include "arguments.h"

struct Loan {
    Loan *next;
    Py_buffer view;
    PyObject *object;
    max_align_t memory[];
};

bool require(Call *call, bool condition, const char *message) {
    if (!call->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, message);
        call->failed = true;
    }
    return !call->failed;
}

static Loan *new_loan(Call *call, size_t bytes) {
    if (call->failed) return NULL;
    Loan *loan = PyMem_Calloc(1, sizeof(Loan) + bytes);
    if (!loan) {
        PyErr_NoMemory();
        call->failed = true;
        return NULL;
    }
    loan->next = call->loans;
    return call->loans = loan;
}

PyObject *call_end(Call *call) {
    for (Loan *loan = call->loans, *next; loan; loan = next) {
        next = loan->next;
        PyBuffer_Release(&loan->view);
        Py_XDECREF(loan->object);
        PyMem_Free(loan);
    }
    return call->failed ? NULL : Py_NewRef(Py_None);
}

void *call_allocate(Call *call, size_t count, size_t size) {
    Loan *loan = new_loan(call, count * size);
    return loan ? loan->memory : NULL;
}

PyObject **items_of(Call *call, PyObject *object, size_t *count) {
    *count = 0;
    if (call->failed) return NULL;
    if (!PyTuple_Check(object)) { /* a tuple lasts as long as the arguments that hold it */
        Loan *loan = new_loan(call, 0);
        if (!loan || (call->failed = !(object = loan->object = PySequence_Tuple(object))))
            return NULL;
    }
    *count = PyTuple_GET_SIZE(object);
    return PySequence_Fast_ITEMS(object);
}

static Py_buffer *view_of(Call *call, PyObject *object, int flags) {
    Loan *loan = new_loan(call, 0);
    if (!loan || (call->failed = PyObject_GetBuffer(object, &loan->view, flags) < 0)) return NULL;
    return &loan->view;
}

static Py_buffer *float_view(Call *call, PyObject *object, int flags) {
    Py_buffer *view = view_of(call, object, flags | PyBUF_FORMAT);
    if (!view) return NULL;
    return require(call, !strcmp(view->format, "f"), "expected a float32 array") ? view : NULL;
}

Floats floats_in(Call *call, PyObject *object, int dimensions) {
    Floats floats = {0};
    Py_buffer *view = float_view(call, object, PyBUF_C_CONTIGUOUS);
    if (!view || !require(call, view->ndim == dimensions, "wrong number of dimensions"))
        return floats;
    floats.at = view->buf;
    floats.size = view->len / sizeof(float);
    for (int i = 0; i < dimensions; i++) floats.shape[i] = view->shape[i];
    return floats;
}

static float *sized(Call *call, PyObject *object, size_t size, int flags) {
    Py_buffer *view = float_view(call, object, flags | PyBUF_C_CONTIGUOUS);
    if (!view) return NULL;
    require(call, view->len / sizeof(float) == size, "the arrays' sizes do not agree");
    return view->buf;
}

const float *sized_in(Call *call, PyObject *object, size_t size) {
    return sized(call, object, size, 0);
}

float *sized_out(Call *call, PyObject *object, size_t size) {
    return sized(call, object, size, PyBUF_WRITABLE);
}

Heads heads_in(Call *call, PyObject *object, size_t *rows, size_t *heads) {
    *rows = *heads = 0;
    Py_buffer *view = float_view(call, object, PyBUF_STRIDES);
    if (!view || !require(call, view->ndim == 3, "wrong number of dimensions")) return (Heads){0};
    const Py_ssize_t *strides = view->strides;
    require(call, strides[0] >= 0 && strides[1] >= 0 && (strides[2] == 4 || view->shape[2] < 2),
            "heads must run forwards, and be dense in their last axis");
    require(call, view->shape[2] <= MAX_HEAD_WIDTH, "the heads are too wide");
    *rows = view->shape[0];
    *heads = view->shape[1];
    return (Heads){view->buf, strides[0] / 4, strides[1] / 4, view->shape[2]};
}

Bytes bytes_in(Call *call, PyObject *object) {
    Py_buffer *view = view_of(call, object, PyBUF_SIMPLE);
    return view ? (Bytes){view->buf, view->len} : (Bytes){0};
}

uint8_t *bytes_out(Call *call, PyObject *object) {
    Py_buffer *view = view_of(call, object, PyBUF_WRITABLE);
    return view ? view->buf : NULL;
}

static intptr_t *indices_of(Call *call, PyObject *object, int flags, size_t *count) {
    *count = 0;
    Py_buffer *view = view_of(call, object, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
    if (!view || !require(call, view->itemsize == sizeof(intptr_t) && strchr("ilqn", *view->format),
                          "expected an array of intp"))
        return NULL;
    *count = view->len / sizeof(intptr_t);
    return view->buf;
}

intptr_t *indices_out(Call *call, PyObject *object, size_t *count) {
    return indices_of(call, object, PyBUF_WRITABLE, count);
}

const intptr_t *indices_in(Call *call, PyObject *object, size_t limit, size_t *count) {
    const intptr_t *indices = indices_of(call, object, 0, count);
    for (size_t i = 0; i < *count; i++)
        require(call, (size_t)indices[i] < limit, "an index is out of range");
    return indices;
}

size_t size_in(Call *call, PyObject *object) {
    if (call->failed) return 0;
    Py_ssize_t size = PyNumber_AsSsize_t(object, PyExc_OverflowError);
    call->failed = size == -1 && PyErr_Occurred();
    return require(call, size >= 0, "a size or offset is negative") ? size : 0;
}

const double *doubles_in(Call *call, PyObject *object, size_t size) {
    size_t count;
    PyObject **items = items_of(call, object, &count);
    require(call, count == size, "the arrays' sizes do not agree");
    double *numbers = call_allocate(call, size, sizeof(double));
    for (size_t i = 0; i < size && !call->failed; i++) {
        numbers[i] = PyFloat_AsDouble(items[i]);
        call->failed = numbers[i] == -1 && PyErr_Occurred();
    }
    return numbers;
}

Activation activation_in(Call *call, PyObject *object) {
    const double *n = doubles_in(call, object, 4);
    if (!require(call, n && n[0] >= SWIGLU && n[0] <= SUM, "no such activation"))
        return (Activation){0};
    return (Activation){n[0], n[1], n[2], n[3]};
}

Form form_in(Call *call, PyObject *object) {
    Form form = {0};
    size_t count, n[5];
    PyObject **items = items_of(call, object, &count);
    if (!require(call, count == 5, "a form has five numbers")) return form;
    for (int i = 0; i < 5; i++) n[i] = size_in(call, items[i]);
    require(call, make_form(&form, n[0], n[1], n[2], n[3], n[4]),
            "the kernels cannot read a matrix of this shape and encoding");
    return form;
}

static PyObject **one_for_each_plane(Call *call, PyObject *object, const Form *form,
                                     size_t *count) {
    PyObject **items = items_of(call, object, count);
    if (!require(call, *count == (size_t)form->planes, "wrong number of planes")) *count = 0;
    return items;
}

Planes planes_in(Call *call, PyObject *buffers, const Form *form) {
    Planes planes = {{0}};
    size_t count;
    PyObject **items = one_for_each_plane(call, buffers, form, &count);
    for (size_t i = 0; i < count; i++) {
        Bytes bytes = bytes_in(call, items[i]);
        if (form->kind == PACKED && i == 2)
            planes.escapes = bytes.size / 4;
        else
            require(call, bytes.size == plane_bytes(form, i, 0, form->rows),
                    "a plane has the wrong size");
        planes.at[i] = bytes.at;
    }
    return planes;
}

Planes planes_at(Call *call, Bytes slot, PyObject *offsets, const Form *form, size_t first_row,
                 size_t rows) {
    Planes planes = {.first_row = first_row};
    size_t count;
    PyObject **items = one_for_each_plane(call, offsets, form, &count);
    for (size_t i = 0; i < count; i++) {
        size_t offset = size_in(call, items[i]);
        if (require(call, offset + plane_bytes(form, i, first_row, rows) <= slot.size,
                    "a plane runs past the end of its slot"))
            planes.at[i] = slot.at + offset;
    }
    return planes;
}

const Tile *tiles_in(Call *call, PyObject *object, const Form *form, size_t *count) {
    PyObject **items = items_of(call, object, count);
    Tile *tiles = call_allocate(call, *count, sizeof(Tile));
    for (size_t i = 0, length; i < *count; i++) {
        PyObject **fields = items_of(call, items[i], &length);
        if (!require(call, length == 4, "a tile has four fields")) break;
        size_t first = size_in(call, fields[2]), rows = size_in(call, fields[3]);
        require(call, first + rows <= form->rows, "a tile runs past the end of its matrix");
        Bytes slot = bytes_in(call, fields[0]);
        tiles[i] = (Tile){planes_at(call, slot, fields[1], form, first, rows), first, rows};
    }
    return tiles;
}
