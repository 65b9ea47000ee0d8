/* Norms, gates, mixes and the other steps that pass once over their rows. */
#pragma once

#include "rows.h"
#include "tiles.h"

INLINE float inverse_rms(const float *x, size_t width, float eps) {
    return 1 / sqrtf(dot(x, x, width) / width + eps);
}

FUNCTION void norm_row(const void *job, size_t row, float *scratch) {
    const Norm op = *(const Norm *)job;
    size_t start = row * op.width;
    float scale = inverse_rms(op.x + start, op.width, op.eps);
    FOR_VECTORS(i, left, op.width) {
        vf y = load_part(op.x + start + i, left) * scale * load_part(op.weight + i, left);
        if (op.gate) y *= sigmoid(load_part(op.gate + start + i, left));
        store_part(op.out + start + i, left, y);
    }
}

static void norm(Pool *pool, const Norm *op) { for_rows(pool, norm_row, op, op->rows, op->width); }

FUNCTION void glu_span(const float *gate, const float *up, size_t size, Activation f, float *out) {
    FOR_VECTORS(i, left, size)
        store_part(out + i, left, gated(load_part(gate + i, left), load_part(up + i, left), f));
}

#define GLU_ITEM 4096

FUNCTION void glu_item(const void *job, size_t item, float *scratch) {
    const Glu *op = job;
    size_t start = item * GLU_ITEM, size = least(GLU_ITEM, op->size - start);
    glu_span(op->gate + start, op->up + start, size, op->activation, op->out + start);
}

static void glu(Pool *pool, const Glu *op) {
    for_rows(pool, glu_item, op, ceil_div(op->size, GLU_ITEM), 2 * GLU_ITEM);
}

FUNCTION void combine_row(const void *job, size_t row, float *scratch) {
    const Combine op = *(const Combine *)job;
    /* The CPU does not prefetch so many short runs well, so the next row's are read in order. */
    const float *next = op.outputs + least(row + 1, op.rows - 1) * op.top_k * op.width;
    FOR_VECTORS(i, left, op.width) {
        vf total = splat(0);
        for (size_t pick = row * op.top_k; pick < (row + 1) * op.top_k; pick++) {
            vf output = load_part(op.outputs + pick * op.width + i, left);
            __builtin_prefetch(next, 0, 2);
            next += least(left, LANES);
            if (op.rounded) output = round_bfloat16(output);
            total = madd(output, splat(op.weights[pick]), total);
        }
        store_part(op.out + row * op.width + i, left, total);
    }
}

static void combine(Pool *pool, const Combine *op) {
    for_rows(pool, combine_row, op, op->rows, op->top_k * op->width);
}

FUNCTION void mix_row(const void *job, size_t row, float *shares) {
    const Mix op = *(const Mix *)job;
    size_t start = row * op.width;
    float best = -INFINITY, total = 0;
    for (size_t n = 0; n < op.count; n++) {
        const float *v = op.values[n] + start;
        shares[n] = dot(v, op.weight, op.width) * inverse_rms(v, op.width, op.eps);
        if (shares[n] > best) best = shares[n];
    }
    for (size_t n = 0; n < op.count; n++) total += shares[n] = expf(shares[n] - best);
    for (size_t n = 0; n < op.count; n++) shares[n] /= total;
    FOR_VECTORS(i, left, op.width) {
        vf y = splat(0);
        for (size_t n = 0; n < op.count; n++)
            y = madd(splat(shares[n]), load_part(op.values[n] + start + i, left), y);
        store_part(op.out + start + i, left, y);
    }
}

static void mix(Pool *pool, const Mix *op) {
    for_rows(pool, mix_row, op, op->rows, op->count * op->width);
}

FUNCTION void rotate_row(const void *job, size_t row, float *scratch) {
    const Rotate op = *(const Rotate *)job;
    size_t half = op.x.width / 2;
    float *cosines = scratch, *sines = scratch + half;
    for (size_t i = 0; i < half; i++) {
        double angle = (op.position + row) * op.frequencies[i];
        cosines[i] = cos(angle);
        sines[i] = sin(angle);
    }
    for (size_t head = 0; head < op.heads; head++) {
        const float *x = op.x.at + row * op.x.row_stride + head * op.x.head_stride;
        float *out = op.out + (row * op.heads + head) * op.x.width;
        if (op.interleaved) {
            for (size_t i = 0; i < half; i++) {
                float a = x[2 * i], b = x[2 * i + 1];
                out[2 * i] = a * cosines[i] - b * sines[i];
                out[2 * i + 1] = a * sines[i] + b * cosines[i];
            }
            continue;
        }
        FOR_VECTORS(i, left, half) {
            vf cosine = load_part(cosines + i, left), sine = load_part(sines + i, left);
            vf a = load_part(x + i, left), b = load_part(x + half + i, left);
            store_part(out + i, left, a * cosine - b * sine);
            store_part(out + half + i, left, a * sine + b * cosine);
        }
    }
}

static void rotate(Pool *pool, const Rotate *op) {
    for_rows(pool, rotate_row, op, op->rows, op->heads * op->x.width);
}

#define CONV_COLUMNS 2048 /* so that threads share even one row, whose taps come from memory */

/* A row of the history followed by y. */
INLINE const float *conv_input(const Conv *op, size_t row) {
    size_t before = op->window - 1;
    return row < before ? op->history + row * op->width : op->y + (row - before) * op->width;
}

/* Some columns of one row. Those of the last row also give the new history. */
FUNCTION void conv_part(const void *job, size_t part, float *scratch) {
    const Conv op = *(const Conv *)job;
    size_t parts = ceil_div(op.width, CONV_COLUMNS), row = part / parts;
    size_t first = part % parts * CONV_COLUMNS, size = least(CONV_COLUMNS, op.width - first);
    FOR_VECTORS(i, left, size) {
        vf z = splat(0);
        for (size_t tap = 0; tap < op.window; tap++)
            z = madd(load_part(op.taps + tap * op.width + first + i, left),
                     load_part(conv_input(&op, row + tap) + first + i, left), z);
        store_part(op.out + row * op.width + first + i, left, z * sigmoid(z));
    }
    for (size_t kept = 0; row + 1 == op.rows && kept + 1 < op.window; kept++)
        memcpy(op.new_history + kept * op.width + first, conv_input(&op, op.rows + kept) + first,
               size * sizeof(float));
}

static void conv(Pool *pool, const Conv *op) {
    size_t parts = op->rows * ceil_div(op->width, CONV_COLUMNS);
    for_rows(pool, conv_part, op, parts, op->window * least(op->width, CONV_COLUMNS));
}
