/* The extension module. _native.pyi describes it. */
#include "arguments.h"
#include "relay.h"
#include "routing.h"

typedef struct {
    PyObject_HEAD
    const Isa *isa;
    Pool *pool;
    PyThread_type_lock lock; /* the pool takes one caller at a time */
} Kernels;

/* Runs a kernel without the GIL, if its arguments were good. */
#define RUN(statement)                                                                             \
    if (!call.failed) {                                                                            \
        Py_BEGIN_ALLOW_THREADS                                                                     \
        PyThread_acquire_lock(self->lock, WAIT_LOCK);                                              \
        statement;                                                                                 \
        PyThread_release_lock(self->lock);                                                         \
        Py_END_ALLOW_THREADS                                                                       \
    }

static PyObject *finish(Call *call, bool had_memory) {
    if (!had_memory) {
        PyErr_NoMemory();
        call->failed = true;
    }
    return call_end(call);
}

static PyObject *finish_with(Call *call, size_t result) {
    Py_XDECREF(call_end(call));
    return call->failed ? NULL : PyLong_FromSize_t(result);
}

static Precision precision_of(const Kernels *self, bool rounded) {
    const Bfloat16 *fast = rounded && self->isa == supported_isas()[0] ? fast_bfloat16() : NULL;
    return (Precision){rounded, fast ? fast->multiplier : NULL};
}

static PyObject *run_linear(Kernels *self, Call call, Linear op, PyObject *x, PyObject *out) {
    Floats rows = floats_in(&call, x, 2);
    require(&call, rows.shape[1] == op.form.cols, "x is not as wide as the matrix");
    op.x = rows.at;
    op.tokens = rows.shape[0];
    op.out = sized_out(&call, out, op.tokens * op.form.rows);
    bool had_memory = true;
    RUN(had_memory = self->isa->linear(self->pool, &op))
    return finish(&call, had_memory);
}

static PyObject *linear(Kernels *self, PyObject *args) {
    PyObject *x, *form, *planes, *out;
    int rounded;
    if (!PyArg_ParseTuple(args, "OOOpO", &x, &form, &planes, &rounded, &out)) return NULL;
    Call call = {0};
    Linear op = {.form = form_in(&call, form), .count = 1};
    op.precision = precision_of(self, rounded);
    Tile whole = {planes_in(&call, planes, &op.form), 0, op.form.rows};
    op.tiles = &whole;
    return run_linear(self, call, op, x, out);
}

static PyObject *linear_tiles(Kernels *self, PyObject *args) {
    PyObject *x, *form, *wave, *out;
    int rounded;
    if (!PyArg_ParseTuple(args, "OOOpO", &x, &form, &wave, &rounded, &out)) return NULL;
    Call call = {0};
    Linear op = {.form = form_in(&call, form), .precision = precision_of(self, rounded)};
    op.tiles = tiles_in(&call, wave, &op.form, &op.count);
    return run_linear(self, call, op, x, out);
}

static PyObject *lookup(Kernels *self, PyObject *args) {
    PyObject *form, *planes, *rows, *out;
    if (!PyArg_ParseTuple(args, "OOOO", &form, &planes, &rows, &out)) return NULL;
    Call call = {0};
    Lookup op = {.form = form_in(&call, form)};
    op.planes = planes_in(&call, planes, &op.form);
    op.rows = indices_in(&call, rows, op.form.rows, &op.count);
    op.out = sized_out(&call, out, op.count * op.form.cols);
    RUN(self->isa->lookup(self->pool, &op))
    return call_end(&call);
}

static PyObject *pack(Kernels *self, PyObject *args) {
    PyObject *form, *wave, *used, *planes;
    if (!PyArg_ParseTuple(args, "OOOO", &form, &wave, &used, &planes)) return NULL;
    Call call = {0};
    Pack op = {.form = form_in(&call, form)};
    Form plain;
    make_form(&plain, op.form.rows, op.form.cols, BF16, 0, 0);
    require(&call, op.form.kind == PACKED, "the form is not a packed one");
    op.tiles = tiles_in(&call, wave, &plain, &op.count);
    op.used = size_in(&call, used);
    op.capacity = planes_in(&call, planes, &op.form).escapes;
    require(&call, op.capacity <= UINT32_MAX, "too many escapes to number");
    size_t count, escapes = 0;
    PyObject **items = items_of(&call, planes, &count);
    if (!require(&call, count == 3, "wrong number of planes")) return call_end(&call);
    op.codes = bytes_out(&call, items[0]);
    op.headers = bytes_out(&call, items[1]);
    op.escapes = bytes_out(&call, items[2]);
    RUN(escapes = self->isa->pack(self->pool, &op))
    return finish_with(&call, escapes);
}

static PyObject *head_linear(Kernels *self, PyObject *args) {
    PyObject *x, *form, *planes, *first, *count, *out;
    int transpose;
    if (!PyArg_ParseTuple(args, "OOOOOpO", &x, &form, &planes, &first, &count, &transpose, &out))
        return NULL;
    Call call = {0};
    Floats rows = floats_in(&call, x, 3);
    HeadLinear op = {.x = rows.at, .tokens = rows.shape[0], .heads = rows.shape[1]};
    op.transpose = transpose;
    op.first = size_in(&call, first);
    op.count = size_in(&call, count);
    op.form = form_in(&call, form);
    op.planes = planes_in(&call, planes, &op.form);
    require(&call, op.heads && op.form.rows % op.heads == 0 &&
                       op.first + op.count <= op.form.rows / op.heads,
            "the heads do not fit the matrix");
    require(&call, rows.shape[2] == (transpose ? op.count : op.form.cols), "x has the wrong width");
    op.out = sized_out(&call, out, op.tokens * op.heads * (transpose ? op.form.cols : op.count));
    bool had_memory = true;
    RUN(had_memory = self->isa->head_linear(self->pool, &op))
    return finish(&call, had_memory);
}

static PyObject *experts(Kernels *self, PyObject *args) {
    PyObject *x, *gate, *up, *down, *activation, *wave, *out;
    Experts op;
    int top_k, rounded;
    if (!PyArg_ParseTuple(args, "OiOOOOOpO", &x, &top_k, &gate, &up, &down, &activation, &wave,
                          &rounded, &out))
        return NULL;
    Call call = {0};
    Floats rows = floats_in(&call, x, 2);
    op.x = rows.at;
    op.top_k = top_k;
    op.precision = precision_of(self, rounded);
    op.activation = activation_in(&call, activation);
    op.gate = form_in(&call, gate);
    op.up = form_in(&call, up);
    op.down = form_in(&call, down);
    require(&call, top_k > 0 && top_k < 1 << 16, "top_k is out of range");
    require(&call, op.gate.cols == rows.shape[1] && op.up.cols == rows.shape[1] &&
                       op.gate.rows == op.down.cols && op.up.rows == op.down.cols,
            "the expert's matrices do not fit x or each other");
    size_t picks = rows.shape[0] * op.top_k;
    op.out = sized_out(&call, out, picks * op.down.rows);
    PyObject **items = items_of(&call, wave, &op.count);
    Expert *list = call_allocate(&call, op.count, sizeof(Expert));
    for (size_t i = 0, count; i < op.count; i++) {
        PyObject **fields = items_of(&call, items[i], &count);
        if (!require(&call, count == 5, "an expert has five fields")) break;
        Bytes slot = bytes_in(&call, fields[0]);
        list[i].gate = planes_at(&call, slot, fields[1], &op.gate, 0, op.gate.rows);
        list[i].up = planes_at(&call, slot, fields[2], &op.up, 0, op.up.rows);
        list[i].down = planes_at(&call, slot, fields[3], &op.down, 0, op.down.rows);
        list[i].picks = indices_in(&call, fields[4], picks, &list[i].count);
    }
    op.experts = list;
    bool had_memory = true;
    RUN(had_memory = self->isa->experts(self->pool, &op))
    return finish(&call, had_memory);
}

static PyObject *combine(Kernels *self, PyObject *args) {
    PyObject *outputs, *weights, *out;
    int rounded;
    if (!PyArg_ParseTuple(args, "OOpO", &outputs, &weights, &rounded, &out)) return NULL;
    Call call = {0};
    Floats x = floats_in(&call, outputs, 3);
    Combine op = {.outputs = x.at, .rows = x.shape[0], .top_k = x.shape[1], .width = x.shape[2]};
    op.rounded = rounded;
    op.weights = sized_in(&call, weights, op.rows * op.top_k);
    op.out = sized_out(&call, out, op.rows * op.width);
    RUN(self->isa->combine(self->pool, &op))
    return call_end(&call);
}

static PyObject *norm(Kernels *self, PyObject *args) {
    PyObject *x, *weight, *gate, *out;
    float eps;
    if (!PyArg_ParseTuple(args, "OOfOO", &x, &weight, &eps, &gate, &out)) return NULL;
    Call call = {0};
    Floats rows = floats_in(&call, x, 2);
    Norm op = {.x = rows.at, .rows = rows.shape[0], .width = rows.shape[1], .eps = eps};
    op.weight = sized_in(&call, weight, op.width);
    op.gate = gate == Py_None ? NULL : sized_in(&call, gate, rows.size);
    op.out = sized_out(&call, out, rows.size);
    RUN(self->isa->norm(self->pool, &op))
    return call_end(&call);
}

static PyObject *glu(Kernels *self, PyObject *args) {
    PyObject *gate, *up, *activation, *out;
    if (!PyArg_ParseTuple(args, "OOOO", &gate, &up, &activation, &out)) return NULL;
    Call call = {0};
    Floats x = floats_in(&call, gate, 1);
    Glu op = {.gate = x.at, .size = x.size, .activation = activation_in(&call, activation)};
    op.up = sized_in(&call, up, x.size);
    op.out = sized_out(&call, out, x.size);
    RUN(self->isa->glu(self->pool, &op))
    return call_end(&call);
}

static PyObject *mix(Kernels *self, PyObject *args) {
    PyObject *values, *weight, *out;
    Mix op;
    if (!PyArg_ParseTuple(args, "OOfO", &values, &weight, &op.eps, &out)) return NULL;
    Call call = {0};
    PyObject **items = items_of(&call, values, &op.count);
    if (!require(&call, op.count && op.count <= MAX_MIXED, "too few or too many values to mix"))
        return call_end(&call);
    Floats first = floats_in(&call, items[0], 2);
    const float **list = call_allocate(&call, op.count, sizeof *list);
    for (size_t i = 0; list && i < op.count; i++) list[i] = sized_in(&call, items[i], first.size);
    op.values = list;
    op.rows = first.shape[0];
    op.width = first.shape[1];
    op.weight = sized_in(&call, weight, op.width);
    op.out = sized_out(&call, out, first.size);
    RUN(self->isa->mix(self->pool, &op))
    return call_end(&call);
}

static PyObject *rotate(Kernels *self, PyObject *args) {
    PyObject *x, *position, *frequencies, *out;
    int interleaved;
    if (!PyArg_ParseTuple(args, "OOOpO", &x, &position, &frequencies, &interleaved, &out))
        return NULL;
    Call call = {0};
    Rotate op = {.interleaved = interleaved};
    op.x = heads_in(&call, x, &op.rows, &op.heads);
    require(&call, op.x.width % 2 == 0, "rotation needs an even width");
    op.position = size_in(&call, position);
    op.frequencies = doubles_in(&call, frequencies, op.x.width / 2);
    op.out = sized_out(&call, out, op.rows * op.heads * op.x.width);
    RUN(self->isa->rotate(self->pool, &op))
    return call_end(&call);
}

static PyObject *conv(Kernels *self, PyObject *args) {
    PyObject *y, *history, *taps, *new_history, *out;
    if (!PyArg_ParseTuple(args, "OOOOO", &y, &history, &taps, &new_history, &out)) return NULL;
    Call call = {0};
    Floats rows = floats_in(&call, y, 2), window = floats_in(&call, taps, 2);
    Conv op = {.y = rows.at, .taps = window.at, .rows = rows.shape[0], .width = rows.shape[1]};
    op.window = window.shape[0];
    require(&call, op.rows, "y has no rows");
    require(&call, op.window && window.shape[1] == op.width, "the taps do not fit y");
    op.history = sized_in(&call, history, window.size - op.width);
    op.new_history = sized_out(&call, new_history, window.size - op.width);
    op.out = sized_out(&call, out, rows.size);
    RUN(self->isa->conv(self->pool, &op))
    return call_end(&call);
}

static PyObject *attention(Kernels *self, PyObject *args) {
    PyObject *q, *k, *v, *window, *sinks, *out;
    float scale;
    if (!PyArg_ParseTuple(args, "OOOfOOO", &q, &k, &v, &scale, &window, &sinks, &out)) return NULL;
    Call call = {0};
    Floats queries = floats_in(&call, q, 3);
    Attention op = {.q = queries.at, .rows = queries.shape[0], .heads = queries.shape[1]};
    size_t positions, groups;
    op.scale = scale;
    op.window = size_in(&call, window);
    op.sinks = sinks == Py_None ? NULL : sized_in(&call, sinks, op.heads);
    op.k = heads_in(&call, k, &op.positions, &op.groups);
    op.v = heads_in(&call, v, &positions, &groups);
    require(&call, positions == op.positions && groups == op.groups && op.rows <= positions &&
                       groups && op.heads % groups == 0 && op.k.width == queries.shape[2],
            "the queries, keys and values do not fit each other");
    op.out = sized_out(&call, out, op.rows * op.heads * op.v.width);
    RUN(self->isa->attention(self->pool, &op))
    return call_end(&call);
}

static PyObject *delta(Kernels *self, PyObject *args) {
    PyObject *q, *k, *v, *f, *beta, *rate, *bias, *bound, *state, *out;
    if (!PyArg_ParseTuple(args, "OOOOOOOOOO", &q, &k, &v, &f, &beta, &rate, &bias, &bound, &state,
                          &out))
        return NULL;
    float lower_bound = bound == Py_None ? 0 : PyFloat_AsDouble(bound);
    if (PyErr_Occurred()) return NULL;
    Call call = {0};
    Floats x = floats_in(&call, v, 3), queries = floats_in(&call, q, 3);
    Delta op = {.v = x.at, .rows = x.shape[0], .heads = x.shape[1], .width = x.shape[2]};
    require(&call, op.width <= MAX_HEAD_WIDTH, "the heads are too wide");
    op.groups = queries.shape[1];
    require(&call, op.groups && op.heads % op.groups == 0, "the arrays' sizes do not agree");
    op.lower_bound = lower_bound;
    op.head_decay = bound == Py_None;
    size_t decays = op.heads * (op.head_decay ? 1 : op.width);
    op.q = sized_in(&call, q, op.rows * op.groups * op.width);
    op.k = sized_in(&call, k, op.rows * op.groups * op.width);
    op.f = sized_in(&call, f, op.rows * decays);
    op.beta = sized_in(&call, beta, op.rows * op.heads);
    op.rate = sized_in(&call, rate, op.heads);
    op.bias = sized_in(&call, bias, decays);
    op.state = sized_out(&call, state, op.heads * op.width * op.width);
    op.out = sized_out(&call, out, x.size);
    RUN(self->isa->delta(self->pool, &op))
    return call_end(&call);
}

static PyObject *scan(Kernels *self, PyObject *buffer) {
    Call call = {0};
    Bytes bytes = bytes_in(&call, buffer);
    uint32_t total = 0;
    RUN(total = self->isa->scan(self->pool, bytes.at, bytes.size))
    return finish_with(&call, total);
}

static void kernels_free(Kernels *self) {
    if (self->pool) pool_free(self->pool);
    if (self->lock) PyThread_free_lock(self->lock);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *kernels_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(args, "si", &name, &threads)) return NULL;
    const Isa *const *isa = supported_isas();
    while (*isa && strcmp((*isa)->name, name)) isa++;
    if (!*isa || threads < 1)
        return PyErr_Format(PyExc_ValueError, "cannot run %s on %d threads", name, threads);
    Kernels *self = (Kernels *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->isa = *isa;
    self->lock = PyThread_allocate_lock();
    self->pool = pool_new(threads);
    if (self->lock && self->pool) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Format(PyExc_OSError, "cannot start %d threads", threads);
}

#define METHOD(name) {#name, (PyCFunction)name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(linear), METHOD(linear_tiles), METHOD(head_linear), METHOD(experts),
    METHOD(lookup), METHOD(pack), METHOD(combine), METHOD(norm), METHOD(glu), METHOD(mix),
    METHOD(rotate), METHOD(conv), METHOD(attention), METHOD(delta),
    {"scan", (PyCFunction)scan, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject kernels_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "deltafin_pipe.compute.kernels._native.Kernels",
    .tp_basicsize = sizeof(Kernels),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = kernels_new,
    .tp_dealloc = (destructor)kernels_free,
    .tp_methods = methods,
};

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Isa *const *isa = supported_isas(); names && *isa; isa++) {
        PyObject *name = PyUnicode_FromString((*isa)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *bfloat16_instructions(PyObject *module, PyObject *unused) {
    return Py_BuildValue("z", fast_bfloat16() ? fast_bfloat16()->name : NULL);
}

static PyMethodDef functions[] = {
    {"bfloat16_instructions", bfloat16_instructions, METH_NOARGS, NULL},
    {"choose_experts", choose_experts, METH_VARARGS, NULL},
    {"score_experts", score_experts, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&kernels_type, &relay_type, &order_type, NULL};
    for (PyTypeObject **type = types; module && *type; type++)
        if (PyModule_AddType(module, *type) < 0) Py_CLEAR(module);
    return module;
}
