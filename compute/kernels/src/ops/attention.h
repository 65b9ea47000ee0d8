/* Causal attention with an online softmax, so that its memory does not grow with the sequence.
 *
 * A query is one row of one head. An item is a run of the queries that share a group's keys. Blocks
 * of keys start at multiples of KEYS, and a key that a query cannot see adds exactly zero. So a
 * query's result does not depend on which other queries are in the pass. */
#pragma once

#include <float.h>

#include "elementwise.h"

#define KEYS 64 /* positions at a time */
#define MAX_QUERIES 48

typedef struct {
    const Attention *op;
    size_t queries, step; /* the number of queries in a group, and in an item */
} Attending;

static inline size_t minus_or_zero(size_t a, size_t b) { return a > b ? a - b : 0; }

/* Hides the keys outside `first` to `end` from one query. Returns its best score so far. */
INLINE float best_score(float *scores, size_t first, size_t end, float best) {
    vf highest = splat(best);
    UNROLL for (int s = 0; s < KEYS; s += LANES) {
        vf seen = load(scores + s);
        if (first || end < KEYS) {
            vu key = lane_numbers() + s;
            vi hidden = (key < (uint32_t)least(first, KEYS)) | (key >= (uint32_t)least(end, KEYS));
            store(scores + s, seen = choose(hidden, splat(-INFINITY), seen));
        }
        highest = larger(seen, highest);
    }
    return largest(highest);
}

/* Turns one query's scores into softmax weights, and returns their sum. */
INLINE float weigh_scores(float *scores, float best) {
    vf added = splat(0);
    UNROLL for (int s = 0; s < KEYS; s += LANES) {
        vf weights = exponential(load(scores + s) - best);
        store(scores + s, weights);
        added += weights;
    }
    return sum(added);
}

FUNCTION void attention_item(const void *job, size_t item, float *scratch) {
    const Attending *j = job;
    const Attention op = *j->op;
    size_t share = op.heads / op.groups, runs = ceil_div(j->queries, j->step), group = item / runs;
    /* Late queries see the most keys, so they start first. */
    size_t first = (runs - 1 - item % runs) * j->step;
    size_t count = least(j->step, j->queries - first);
    size_t q_stride = round_up(op.k.width, 16), sums_stride = round_up(op.v.width, 16);
    float *scores = scratch, *q = scores + count * KEYS, *sums = q + count * q_stride;
    float best[MAX_QUERIES], total[MAX_QUERIES], shrink[MAX_QUERIES] = {0};
    size_t place[MAX_QUERIES], seen[MAX_QUERIES];

    for (size_t n = 0; n < count; n++) {
        size_t row = (first + n) / share;
        place[n] = row * op.heads + group * share + (first + n) % share;
        seen[n] = op.positions - op.rows + row + 1;
        best[n] = op.sinks ? op.sinks[place[n] % op.heads] : -FLT_MAX;
        total[n] = op.sinks ? 1 : 0;
        const float *query = op.q + place[n] * op.k.width;
        FOR_VECTORS(i, left, op.k.width)
            store(q + n * q_stride + i, load_part(query + i, left) * op.scale);
    }
    memset(sums, 0, count * sums_stride * sizeof(float));

    const float *k = op.k.at + group * op.k.head_stride, *v = op.v.at + group * op.v.head_stride;
    size_t window = op.window ? op.window : op.positions;
    for (size_t s = minus_or_zero(seen[0], window) / KEYS * KEYS; s < seen[count - 1]; s += KEYS) {
        size_t keys = least(KEYS, seen[count - 1] - s);
        memset(scores, 0, count * KEYS * sizeof(float));
        add_dots((Rows){q, q_stride, count},
                 (Rows){k + s * op.k.row_stride, op.k.row_stride, keys}, op.k.width,
                 scores, KEYS);
        /* Short loops without branches, so that the CPU overlaps the queries' long chains. */
        for (size_t n = 0; n < count; n++) {
            float top = best_score(scores + n * KEYS, minus_or_zero(seen[n], window + s),
                                   minus_or_zero(seen[n], s), best[n]);
            shrink[n] = best[n] - top;
            best[n] = top;
        }
        for (size_t n = 0; n < count; n += LANES) store(shrink + n, exponential(load(shrink + n)));
        for (size_t n = 0; n < count; n++)
            total[n] = total[n] * shrink[n] + weigh_scores(scores + n * KEYS, best[n]);
        for (size_t n = 0; n < count; n++)
            for (float *at = sums + n * sums_stride, *end = at + sums_stride; at < end; at += LANES)
                store(at, load(at) * shrink[n]);
        add_blends((Rows){scores, KEYS, count},
                   (Rows){v + s * op.v.row_stride, op.v.row_stride, keys}, op.v.width,
                   sums, sums_stride);
    }
    for (size_t n = 0; n < count; n++) {
        float *out = op.out + place[n] * op.v.width;
        FOR_VECTORS(i, left, op.v.width)
            store_part(out + i, left, load(sums + n * sums_stride + i) / total[n]);
    }
}

static void attention(Pool *pool, const Attention *op) {
    if (!op->rows || !op->heads) return;
    size_t fit = SCRATCH_FLOATS / (KEYS + round_up(op->k.width, 16) + round_up(op->v.width, 16));
    size_t even_share = round_up(ceil_div(op->rows * op->heads, pool_threads(pool)), TILE);
    size_t step = least(least(fit, MAX_QUERIES), even_share);
    Attending job = {op, op->rows * (op->heads / op->groups), step};
    pool_run(pool, attention_item, &job, op->groups * ceil_div(job.queries, step));
}
