/* The delta rule's recurrence. An item is one head, whose state stays in the CPU cache. */
#pragma once

#include "decode.h"
#include "elementwise.h"

/* Updates n rows of the state, which do not depend on each other, and gives their outputs. */
INLINE void delta_rows(int n, float *state, size_t width, const float *q, const float *k,
                       const float *decay, const float *v, float beta, float *out) {
    vf total[4] = {{0}}, change[4];
    FOR_VECTORS(i, left, width) {
        vf decayed_key = load(decay + i) * load(k + i);
        UNROLL for (int r = 0; r < n; r++)
            total[r] = madd(load_part(state + r * width + i, left), decayed_key, total[r]);
    }
    f4 recalled = sum4(total[0], total[1], total[2], total[3]);
    UNROLL for (int r = 0; r < n; r++) {
        change[r] = splat(beta * (v[r] - recalled[r]));
        total[r] = splat(0);
    }
    FOR_VECTORS(i, left, width) {
        vf key = load(k + i), query = load(q + i), kept = load(decay + i);
        UNROLL for (int r = 0; r < n; r++) {
            vf s = madd(change[r], key, load_part(state + r * width + i, left) * kept);
            store_part(state + r * width + i, left, s);
            total[r] = madd(s, query, total[r]);
        }
    }
    f4 outputs = sum4(total[0], total[1], total[2], total[3]);
    UNROLL for (int r = 0; r < n; r++) out[r] = outputs[r];
}

FUNCTION void delta_head(const void *job, size_t head, float *scratch) {
    const Delta op = *(const Delta *)job;
    size_t width = op.width, padded = round_up(width, 16);
    float *q = scratch, *k = q + padded, *decay = k + padded;
    float *state = op.state + head * width * width;
    for (size_t row = 0; row < op.rows; row++) {
        size_t place = row * op.heads + head, start = place * width;
        size_t shared = place / (op.heads / op.groups) * width;
        const float *query = op.q + shared, *key = op.k + shared;
        float q_scale = 1 / sqrtf((dot(query, query, width) + 1e-6f) * width);
        float k_scale = 1 / sqrtf(dot(key, key, width) + 1e-6f);
        float beta = sigmoid(splat(op.beta[place]))[0];
        float kept = 0;
        if (op.head_decay) kept = expf(-op.rate[head] * softplus(op.f[place] + op.bias[head]));
        FOR_VECTORS(i, left, width) {
            store(q + i, load_part(query + i, left) * q_scale);
            store(k + i, load_part(key + i, left) * k_scale);
            if (op.head_decay) {
                store(decay + i, splat(kept));
                continue;
            }
            vf f = load_part(op.f + start + i, left) + load_part(op.bias + head * width + i, left);
            store(decay + i, exponential(op.lower_bound * sigmoid(op.rate[head] * f)));
        }
        const float *v = op.v + start;
        float *out = op.out + start;
        size_t r = 0;
        for (; r + 4 <= width; r += 4) {
            /* For the first row, the state still comes from memory. */
            if (!row) prefetch((uintptr_t)(state + (r + 8) * width), 4 * width * sizeof(float));
            delta_rows(4, state + r * width, width, q, k, decay, v + r, beta, out + r);
        }
        for (; r < width; r++)
            delta_rows(1, state + r * width, width, q, k, decay, v + r, beta, out + r);
    }
}

static void delta(Pool *pool, const Delta *op) {
    for_rows(pool, delta_head, op, op->heads, op->rows * op->width * op->width);
}
