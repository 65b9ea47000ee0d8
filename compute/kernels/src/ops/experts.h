/* Runs a wave of experts. Those with few rows are grouped, so threads synchronize less often. */
#pragma once

#include "elementwise.h"
#include "products.h"

/* Experts that run together, with at most MAX_TOKENS picks in all. An expert with more picks is
 * split across groups. */
typedef struct {
    const Experts *op;
    Expert members[MAX_PRODUCTS / 2];
    size_t count, tokens;
    intptr_t picks[MAX_TOKENS];
    float *for_gate, *for_up, *gate, *up, *for_down; /* each with a row for every pick */
} Group;

FUNCTION void gather_pick(const void *job, size_t row, float *scratch) {
    const Group *g = job;
    const Experts *op = g->op;
    const float *x = op->x + g->picks[row] / op->top_k * op->gate.cols;
    size_t offset = row * arranged_stride(&op->gate);
    arrange(&op->gate, x, g->for_gate + offset);
    if (g->for_up != g->for_gate) arrange(&op->up, x, g->for_up + offset);
}

FUNCTION void activate_pick(const void *job, size_t row, float *scratch) {
    const Group *g = job;
    const Form *down = &g->op->down;
    float *gate = g->gate + row * down->cols;
    glu_span(gate, g->up + row * down->cols, down->cols, g->op->activation, gate);
    arrange(down, gate, g->for_down + row * arranged_stride(down));
}

static bool group_run(Pool *pool, Group *g) {
    const Experts *op = g->op;
    size_t width = op->down.cols, hidden = round_up(g->tokens * width, 16);
    size_t in_stride = arranged_stride(&op->gate), down_stride = arranged_stride(&op->down);
    size_t inputs = g->tokens * in_stride, second = op->up.kind == op->gate.kind ? 0 : inputs;
    g->for_gate = pool_workspace(pool, second + inputs + 2 * hidden + g->tokens * down_stride);
    if (!g->for_gate) return false;
    g->for_up = g->for_gate + second;
    g->gate = g->for_up + inputs;
    g->up = g->gate + hidden;
    g->for_down = g->up + hidden;

    Batch batch;
    batch.count = 0;
    for_rows(pool, gather_pick, g, g->tokens, op->gate.cols);
    for (size_t i = 0, row = 0; i < g->count; row += g->members[i++].count) {
        const Expert *e = &g->members[i];
        batch_add(pool, &batch, (Product){&op->gate, e->gate, width, g->for_gate + row * in_stride,
                                          e->count, g->gate + row * width, width, NULL});
        batch_add(pool, &batch, (Product){&op->up, e->up, width, g->for_up + row * in_stride,
                                          e->count, g->up + row * width, width, NULL});
    }
    batch_run(pool, &batch);
    for_rows(pool, activate_pick, g, g->tokens, 4 * width);
    for (size_t i = 0, row = 0; i < g->count; row += g->members[i++].count) {
        const Expert *e = &g->members[i];
        batch_add(pool, &batch,
                  (Product){&op->down, e->down, op->down.rows, g->for_down + row * down_stride,
                            e->count, op->out, op->down.rows, e->picks});
    }
    batch_run(pool, &batch);
    g->count = g->tokens = 0;
    return true;
}

static bool experts(Pool *pool, const Experts *op) {
    Group g;
    g.op = op;
    g.count = g.tokens = 0;
    for (const Expert *e = op->experts; e < op->experts + op->count; e++)
        for (size_t t = 0, step = piece_tokens(e->count); t < e->count; t += step) {
            Expert piece = {e->gate, e->up, e->down, e->picks + t, least(step, e->count - t)};
            bool full = g.count == MAX_PRODUCTS / 2 || g.tokens + piece.count > MAX_TOKENS;
            if (full && !group_run(pool, &g)) return false;
            memcpy(g.picks + g.tokens, piece.picks, piece.count * sizeof *g.picks);
            g.members[g.count++] = piece;
            g.tokens += piece.count;
        }
    return group_run(pool, &g);
}
