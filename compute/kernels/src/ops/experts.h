/* Runs a wave of experts. Those with few rows are grouped, so threads synchronize less often.
 *
 * In a large wave, each thread runs whole experts instead. Then none waits between an expert's
 * steps, and the steps' results never cross to another core's cache. */
#pragma once

#include "elementwise.h"
#include "precision.h"

#define SOLOS_EACH 8             /* the fewest experts for each thread, or they end unevenly */
#define SOLO_PICKS 16            /* the fewest on average; with fewer, sharing is as fast */
#define SOLO_FLOATS (512 * 1024) /* of each thread's own workspace */

/* One of an expert's matrices, with the input of every pick as that matrix takes it. */
typedef struct {
    const Multiplier *by;
    const Form *form;
    size_t stride;
    float *x;
} Input;

/* Experts that run together, with at most MAX_TOKENS picks in all. An expert with more picks is
 * split across groups. */
typedef struct {
    const Experts *op;
    Expert members[MAX_PRODUCTS / 2];
    size_t count, tokens;
    intptr_t picks[MAX_TOKENS];
    uint16_t places[MAX_TOKENS], left[MAX_TOKENS]; /* the member's picks before each, and from it */
    Input for_gate, for_up, for_down;
    float *gate, *up; /* each with a row for every pick */
} Group;

static Input input_for(const Form *form, Precision precision) {
    const Multiplier *by = multiplier_for(form, precision);
    return (Input){by, form, by->stride(form)};
}

/* The picks of the run that starts at this row, or 0 if none does. */
static size_t run_at(const Group *g, Input input, size_t row) {
    return g->places[row] % input.by->run ? 0 : least(input.by->run, g->left[row]);
}

static void gather_run(const Group *g, Input input, size_t row) {
    const float *x[MAX_RUN];
    size_t count = run_at(g, input, row);
    for (size_t t = 0; t < count; t++)
        x[t] = g->op->x + g->picks[row + t] / g->op->top_k * input.form->cols;
    if (count) input.by->arrange(input.form, x, count, input.x + row * input.stride);
}

static void gather_picks(const void *job, size_t row, float *scratch) {
    const Group *g = job;
    gather_run(g, g->for_gate, row);
    if (g->for_up.x != g->for_gate.x) gather_run(g, g->for_up, row);
}

FUNCTION void activate_picks(const void *job, size_t row, float *scratch) {
    const Group *g = job;
    const Input input = g->for_down;
    const float *x[MAX_RUN];
    size_t count = run_at(g, input, row), width = input.form->cols;
    for (size_t t = 0; t < count; t++) {
        float *gate = g->gate + (row + t) * width;
        glu_span(gate, g->up + (row + t) * width, width, g->op->activation, gate);
        x[t] = gate;
    }
    if (count) input.by->arrange(input.form, x, count, input.x + row * input.stride);
}

/* The product of a member whose picks start at `row`. */
static Product member_product(Input input, Planes planes, size_t row, size_t count, float *out,
                              const intptr_t *out_rows) {
    const float *x = input.x + row * input.stride;
    size_t rows = input.form->rows;
    return (Product){input.by, input.form, planes, rows, x, count, out, rows, out_rows};
}

/* The workspace that a pick takes. */
static size_t pick_floats(const Group *g) {
    size_t second = g->op->up.kind == g->op->gate.kind ? 0 : g->for_gate.stride;
    return second + g->for_up.stride + 2 * g->op->down.cols + g->for_down.stride;
}

static bool group_run(Pool *pool, Group *g) {
    const Experts *op = g->op;
    size_t width = op->down.cols, hidden = round_up(g->tokens * width, 16);
    size_t second = op->up.kind == op->gate.kind ? 0 : g->tokens * g->for_gate.stride;
    size_t inputs = second + g->tokens * g->for_up.stride;
    g->for_gate.x = pool_workspace(pool, inputs + 2 * hidden + g->tokens * g->for_down.stride);
    if (!g->for_gate.x) return false;
    g->for_up.x = g->for_gate.x + second;
    g->gate = g->for_gate.x + inputs;
    g->up = g->gate + hidden;
    g->for_down.x = g->up + hidden;

    Batch batch;
    batch.count = 0;
    for_rows(pool, gather_picks, g, g->tokens, op->gate.cols);
    for (size_t i = 0, row = 0; i < g->count; row += g->members[i++].count) {
        const Expert *e = &g->members[i];
        float *gate = g->gate + row * width, *up = g->up + row * width;
        batch_add(pool, &batch, member_product(g->for_gate, e->gate, row, e->count, gate, NULL));
        batch_add(pool, &batch, member_product(g->for_up, e->up, row, e->count, up, NULL));
    }
    batch_run(pool, &batch);
    for_rows(pool, activate_picks, g, g->tokens, 4 * width);
    for (size_t i = 0, row = 0; i < g->count; row += g->members[i++].count) {
        const Expert *e = &g->members[i];
        batch_add(pool, &batch,
                  member_product(g->for_down, e->down, row, e->count, op->out, e->picks));
    }
    batch_run(pool, &batch);
    g->count = g->tokens = 0;
    return true;
}

static void group_open(Group *g, const Experts *op) {
    g->op = op;
    g->for_gate = input_for(&op->gate, op->precision);
    g->for_up = input_for(&op->up, op->precision);
    g->for_down = input_for(&op->down, op->precision);
    g->count = g->tokens = 0;
}

/* Runs the group whenever it is full. */
static bool group_add(Pool *pool, Group *g, const Expert *e) {
    for (size_t t = 0, step = piece_tokens(e->count); t < e->count; t += step) {
        Expert piece = {e->gate, e->up, e->down, e->picks + t, least(step, e->count - t)};
        bool full = g->count == MAX_PRODUCTS / 2 || g->tokens + piece.count > MAX_TOKENS;
        if (full && !group_run(pool, g)) return false;
        g->members[g->count++] = piece;
        for (size_t i = 0; i < piece.count; i++, g->tokens++) {
            g->picks[g->tokens] = piece.picks[i];
            g->places[g->tokens] = i;
            g->left[g->tokens] = piece.count - i;
        }
    }
    return true;
}

typedef struct {
    const Experts *op;
    size_t most_picks; /* of an expert that one thread runs alone */
} Solos;

static bool solo_expert(const void *job, size_t index, Pool *solo) {
    const Solos *j = job;
    const Expert *e = j->op->experts + index;
    if (e->count > j->most_picks) return true;
    Group g;
    group_open(&g, j->op);
    return group_add(solo, &g, e) && group_run(solo, &g);
}

/* 0 if the threads should share every expert. */
static size_t most_solo_picks(const Group *g, size_t threads) {
    const Experts *op = g->op;
    if (threads < 2 || op->count < SOLOS_EACH * threads) return 0;
    size_t picks = 0, fit = SOLO_FLOATS / pick_floats(g);
    for (size_t i = 0; i < op->count; i++) picks += op->experts[i].count;
    if (picks < SOLO_PICKS * op->count) return 0;
    return least(picks / (2 * threads), fit < MAX_TOKENS ? fit : SIZE_MAX);
}

static bool experts(Pool *pool, const Experts *op) {
    Group g;
    group_open(&g, op);
    Solos solos = {op, most_solo_picks(&g, pool_threads(pool))};
    if (solos.most_picks && !pool_run_solo(pool, solo_expert, &solos, op->count)) return false;
    for (const Expert *e = op->experts; e < op->experts + op->count; e++)
        if (e->count > solos.most_picks && !group_add(pool, &g, e)) return false;
    return group_run(pool, &g);
}
