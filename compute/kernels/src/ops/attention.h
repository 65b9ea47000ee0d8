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

/* Turns one query's scores into softmax weights, and rescales its earlier sums to match. The query
 * sees the keys from `first` up to `end`. */
INLINE void softmax_step(float *scores, size_t first, size_t end, float *best, float *total,
                         float *sums, size_t width) {
    for (size_t s = 0; s < least(first, KEYS); s++) scores[s] = -INFINITY;
    for (size_t s = end; s < KEYS; s++) scores[s] = -INFINITY;
    vf highest = splat(*best), added = splat(0);
    for (size_t s = 0; s < KEYS; s += LANES) highest = larger(load(scores + s), highest);
    float top = largest(highest);
    if (top > *best) {
        vf shrink = exponential(splat(*best - top));
        FOR_VECTORS(i, left, width) store_part(sums + i, left, load_part(sums + i, left) * shrink);
        *total *= shrink[0];
        *best = top;
    }
    for (size_t s = 0; s < KEYS; s += LANES) {
        vf weights = exponential(load(scores + s) - top);
        store(scores + s, weights);
        added += weights;
    }
    *total += sum(added);
}

/* One group's rows lie too far apart for the hardware prefetcher. */
INLINE void prefetch_rows(const float *at, Cache cache, size_t first, size_t end) {
    for (size_t s = first; s < end; s++)
        for (size_t i = 0; i < cache.width; i += 16)
            __builtin_prefetch(at + s * cache.position_stride + i, 0, 2);
}

FUNCTION void attention_item(const void *job, size_t item, float *scratch) {
    const Attending *j = job;
    const Attention op = *j->op;
    size_t share = op.heads / op.groups, group = item % op.groups;
    /* Late queries see the most keys, so they start first. */
    size_t first = (ceil_div(j->queries, j->step) - 1 - item / op.groups) * j->step;
    size_t count = least(j->step, j->queries - first);
    size_t q_stride = round_up(op.k.width, 16), sums_stride = round_up(op.v.width, 16);
    float *scores = scratch, *q = scores + count * KEYS, *sums = q + count * q_stride;
    float best[MAX_QUERIES], total[MAX_QUERIES];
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

    const float *k = op.k.at + group * op.k.group_stride, *v = op.v.at + group * op.v.group_stride;
    size_t window = op.window ? op.window : op.positions;
    for (size_t s = minus_or_zero(seen[0], window) / KEYS * KEYS; s < seen[count - 1]; s += KEYS) {
        size_t keys = least(KEYS, seen[count - 1] - s);
        if (op.groups > 1 && op.rows == 1) {
            prefetch_rows(v, op.v, s, s + keys);
            prefetch_rows(k, op.k, s + keys, least(s + 2 * KEYS, op.positions));
        }
        memset(scores, 0, count * KEYS * sizeof(float));
        add_dots((Rows){q, q_stride, count},
                 (Rows){k + s * op.k.position_stride, op.k.position_stride, keys}, op.k.width,
                 scores, KEYS);
        for (size_t n = 0; n < count; n++)
            softmax_step(scores + n * KEYS, minus_or_zero(seen[n], window + s),
                         minus_or_zero(seen[n], s), best + n, total + n, sums + n * sums_stride,
                         op.v.width);
        add_blends((Rows){scores, KEYS, count},
                   (Rows){v + s * op.v.position_stride, op.v.position_stride, keys}, op.v.width,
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
