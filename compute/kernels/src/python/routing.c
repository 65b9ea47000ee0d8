/* Routing, for every backend. It needs no pool, so several threads may route at once. */
#include "routing.h"

static Route route_in(Call *call, PyObject *rule, PyObject *logits, PyObject *bias) {
    const double *n = doubles_in(call, rule, 6);
    Floats x = floats_in(call, logits, 2);
    Route op = {.logits = x.at, .rows = x.shape[0], .experts = x.shape[1]};
    if (!require(call, n && n[0] >= SOFTMAX_SHARES && n[0] <= ROOT_SOFTPLUS_SHARES && n[1] >= 1 &&
                           n[1] <= op.experts && n[4] >= 1 && n[5] >= 1,
                 "no such routing"))
        return op;
    op.rule = (Routing){n[0], n[1], n[2], n[3], n[4], n[5]};
    op.bias = bias == Py_None ? NULL : sized_in(call, bias, op.experts);
    if (op.rule.top_groups < op.rule.groups) {
        require(call, op.experts % op.rule.groups == 0 && op.experts > op.rule.groups,
                "the experts do not form groups of two or more");
        op.room = call_allocate(call, 2 * op.rule.groups, sizeof(float));
        op.kept_groups = call_allocate(call, op.rule.groups, sizeof(intptr_t));
    }
    return op;
}

static PyObject *run(Call *call, const Route *op) {
    if (!call->failed) {
        Py_BEGIN_ALLOW_THREADS
        supported_isas()[0]->route(op);
        Py_END_ALLOW_THREADS
    }
    return call_end(call);
}

PyObject *score_experts(PyObject *module, PyObject *args) {
    PyObject *rule, *logits, *bias, *out;
    if (!PyArg_ParseTuple(args, "OOOO", &rule, &logits, &bias, &out)) return NULL;
    Call call = {0};
    Route op = route_in(&call, rule, logits, bias);
    op.scores = sized_out(&call, out, op.rows * op.experts);
    return run(&call, &op);
}

PyObject *choose_experts(PyObject *module, PyObject *args) {
    PyObject *rule, *logits, *bias, *chosen, *weights;
    int listed;
    if (!PyArg_ParseTuple(args, "OOOpOO", &rule, &logits, &bias, &listed, &chosen, &weights))
        return NULL;
    Call call = {0};
    Route op = route_in(&call, rule, logits, bias);
    size_t picks = op.rows * op.rule.top_k, count = picks;
    op.listed = listed;
    op.chosen = listed ? (intptr_t *)indices_in(&call, chosen, op.experts, &count)
                       : indices_out(&call, chosen, &count);
    require(&call, count == picks, "the arrays' sizes do not agree");
    op.weights = sized_out(&call, weights, picks);
    op.scores = call_allocate(&call, op.experts, sizeof(float));
    return run(&call, &op);
}
