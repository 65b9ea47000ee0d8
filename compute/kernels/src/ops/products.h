/* Multiplies encoded weights by activations that `arrange` has permuted.
 *
 * With few rows of activations, memory bandwidth is the limit, so `stream` decodes the weights in
 * registers as it reads them. With more, `panel` decodes up to PANEL_ROWS rows of a span into the
 * CPU cache once, and uses them for all rows.
 *
 * Both methods add in one order, which only the number of columns decides. The columns are cut into
 * spans of at most SPAN floats or pairs. Within a span each lane adds its products from left to
 * right, and then the lanes are summed. The spans' sums are added from left to right. */
#pragma once

#include "batch.h"

#define STREAM_ROWS 4

/* How `stream` reads memory, unless an instruction set's file has tuned it for its CPUs. */
#ifndef STREAM_AHEAD
#define STREAM_AHEAD 4096 /* bytes, shared between the runs that are read side by side */
#define STREAM_LOCALITY 3 /* as __builtin_prefetch takes it */
#define BFLOAT16_RUNS STREAM_ROWS /* for one token and bfloat16 weights, packed or plain */
#endif

_Static_assert(PANEL_ROWS * (SPAN + MAX_TOKENS) + SCALE_FLOATS <= SCRATCH_FLOATS, "panel");
_Static_assert(STREAM_ROWS * SCALE_FLOATS <= SCRATCH_FLOATS, "stream");

/* The blocks in each span but the last, for the fewest nearly equal spans of at most SPAN. */
static inline size_t span_blocks(const Form *form) {
    size_t blocks = ceil_div(form->cols, BLOCK);
    return ceil_div(blocks, ceil_div(blocks, SPAN / OPERAND_FLOATS));
}

INLINE void stream_step(int n, const vf w[OPERAND_VECTORS], const float *x, size_t x_stride,
                        vf total[STREAM_TOKENS]) {
    UNROLL for (int i = 0; i < OPERAND_VECTORS; i++) {
        UNROLL for (int t = 0; t < n; t++)
            total[t] = multiply_add(w[i], load(x + t * x_stride + i * LANES), total[t]);
    }
}

/* Adds the blocks from `first` to `end` of m rows of weights to sums[token][row]. It prefetches
 * `ahead` bytes after each block. */
INLINE void stream_span(Kind kind, int n, int m, const Form *form, Row rows[STREAM_ROWS],
                        const float *x, size_t first, size_t end, uintptr_t ahead,
                        f4 sums[STREAM_TOKENS]) {
    const size_t whole = least(end, form->cols / BLOCK), x_stride = arranged_stride(form);
    vf total[STREAM_ROWS][STREAM_TOKENS], w[OPERAND_VECTORS];
    UNROLL for (int i = 0; i < m * n; i++) total[i / n][i % n] = splat(0);
    for (size_t block = first; block < whole; block++) {
        UNROLL for (int r = 0; r < m; r++) {
            uintptr_t at = (uintptr_t)rows[r].codes + block * block_bytes(kind) + ahead;
            for (size_t i = 0; i < block_bytes(kind); i += 64)
                __builtin_prefetch((const void *)(at + i), 0, STREAM_LOCALITY);
            decode_block(kind, form, &rows[r], block, w);
            stream_step(n, w, x + block * OPERAND_FLOATS, x_stride, total[r]);
        }
    }
    if (may_end_inside_block(kind) && __builtin_expect(whole < end, 0)) {
        float last[STREAM_ROWS][OPERAND_FLOATS];
        UNROLL for (int r = 0; r < m; r++)
            decode_last_block(form, rows[r].codes, rows[r].scales, last[r]);
        UNROLL for (int r = 0; r < m; r++) {
            UNROLL for (int i = 0; i < OPERAND_VECTORS; i++) w[i] = load(last[r] + i * LANES);
            stream_step(n, w, x + whole * OPERAND_FLOATS, x_stride, total[r]);
        }
    }
    UNROLL for (int t = 0; t < n; t++)
        sums[t] += sum4(total[0][t], total[1][t], total[2 % m][t], total[3 % m][t]);
}

/* Rows of weights at a time. They share each load of x, and hide the latency of adding. */
INLINE int stream_rows(Kind kind, int n) {
    if (n == 1) return kind == BF16 || kind == PACKED ? BFLOAT16_RUNS : STREAM_ROWS;
    return TILE > STREAM_TOKENS ? STREAM_ROWS : 2;
}

INLINE void stream_as(Kind kind, int n, Item item, Item following, float *scratch) {
    const Product *p = item.product;
    const Form *form = p->form;
    const int m = stream_rows(kind, n);
    const size_t first = item.first, end = item.end;
    const size_t blocks = ceil_div(form->cols, BLOCK), step = span_blocks(form);
    /* The m rows come from m separate parts of the item, so memory is read in m sequential runs. */
    const size_t apart = ceil_div(end - first, m), run_bytes = apart * form->row_bytes[0];
    /* Past a run's end, prefetching goes on with the same run of the following item. */
    const uintptr_t jump = first_code(following) - first_code(item) - run_bytes;
    for (size_t row = first; row < first + apart; row++) {
        Row rows[STREAM_ROWS];
        f4 sums[STREAM_TOKENS] = {{0}};
        UNROLL for (int r = 0; r < m; r++)
            rows[r] = open_row(kind, form, p->planes, least(row + r * apart, end - 1), 0, blocks,
                               scratch + r * least(2 * blocks + LANES, SCALE_FLOATS));
        for (size_t block = 0; block < blocks; block += step) {
            size_t stop = least(block + step, blocks), ahead = STREAM_AHEAD / m;
            size_t middle = (block + stop) / 2 * block_bytes(kind);
            if ((row - first) * form->row_bytes[0] + middle + ahead >= run_bytes) ahead += jump;
            stream_span(kind, n, m, form, rows, p->x, block, stop, ahead, sums);
        }
        UNROLL for (int i = 0; i < m * n; i++)
            out_row(p, i / m)[least(row + i % m * apart, end - 1)] = sums[i / m][i % m];
    }
}

/* The most tokens that `stream` handles. Each count compiles to a loop of its own, so rare kinds
 * and instruction sets with a small TILE get only one. */
static inline size_t stream_tokens(Kind kind) {
    return kind == F16 || kind == F32 || is_bit_stream(kind) || TILE < 3 ? 1 : STREAM_TOKENS;
}

#define STREAM_CASE(n)                                                                             \
    case n:                                                                                        \
        FOR_KIND(p->form->kind,                                                                    \
                 if (n <= stream_tokens(KIND)) stream_as(KIND, n, item, following, scratch))       \
        break;

FUNCTION void stream(Item item, Item following, float *scratch) {
    const Product *p = item.product;
    switch (p->tokens) { STREAM_CASE(1) STREAM_CASE(2) STREAM_CASE(3) STREAM_CASE(4) }
}

/* A panel interleaves each four rows vector by vector, so that a product reads it sequentially.
 * The CPU prefetches one sequential run far better than four. */
INLINE void decode_panel(Item item, size_t block, size_t blocks, float *room, float *panel) {
    const Product *p = item.product;
    for (size_t r = 0; r < round_up(item.end - item.first, 4); r++)
        decode_row(p->form, p->planes, least(item.first + r, item.end - 1), block, blocks, room,
                   panel + r / 4 * 4 * blocks * OPERAND_FLOATS + r % 4 * LANES, 4);
}

/* It also prefetches the tokens' `outs`, unless they are NULL, since a store that missed the cache
 * would stall all later stores. So would too many prefetches at once. */
INLINE void multiply_panel(int n, const float *x, size_t x_stride, const float *panel, size_t rows,
                           size_t cols, float *sums, float *const *outs, Prefetcher *next) {
    for (size_t r = 0; r < rows; r += 4, panel += 4 * cols) {
        const float *w[4] = {panel, panel + LANES, panel + 2 * LANES, panel + 3 * LANES};
        if (outs && r / 4 < n) prefetch((uintptr_t)outs[r / 4], rows * sizeof(float) + 63);
        dots_tile(n, x, x_stride, w, 4, cols, sums + r, PANEL_ROWS, next);
    }
}

FUNCTION void panel(Item item, Item following, float *scratch) {
    const Product *p = item.product;
    const Form *form = p->form;
    float *totals = scratch + PANEL_ROWS * SPAN, *room = totals + PANEL_ROWS * MAX_TOKENS;
    size_t blocks = ceil_div(form->cols, BLOCK), step = span_blocks(form);
    size_t x_stride = arranged_stride(form), rows = item.end - item.first;
    for (size_t block = 0; block < blocks; block += step) {
        size_t count = least(step, blocks - block), size = count * OPERAND_FLOATS;
        bool last = block + step >= blocks;
        decode_panel(item, block, count, room, scratch);
        Prefetcher next = last ? prefetcher(following, 0, span_blocks(following.product->form))
                               : prefetcher(item, block + step, step);
        for (size_t t = 0, tiles = ceil_div(p->tokens, TILE), n; tiles; t += n, tiles--) {
            const float *x = p->x + t * x_stride + block * OPERAND_FLOATS;
            float *sums = totals + (step < blocks ? t * PANEL_ROWS : 0); /* kept between spans */
            n = ceil_div(p->tokens - t, tiles);
            if (!block) memset(sums, 0, n * PANEL_ROWS * sizeof(float));
            float *outs[TILE];
            for (size_t i = 0; i < n; i++) outs[i] = out_row(p, t + i) + item.first;
            FOR_COUNT(n, multiply_panel(N, x, x_stride, scratch, rows, size, sums,
                                        last ? outs : NULL, &next))
            for (size_t i = 0; last && i < n; i++, sums += PANEL_ROWS)
                FOR_VECTORS(r, left, rows) store_part(outs[i] + r, left, load(sums + r));
        }
    }
}

FUNCTION void multiply(Item item, Item following, float *scratch) {
    if (item.product->tokens > stream_tokens(item.product->form->kind))
        panel(item, following, scratch);
    else
        stream(item, following, scratch);
}

static size_t item_rows(const Product *p, size_t divisor) {
    size_t best = p->tokens > stream_tokens(p->form->kind) ? PANEL_ROWS : streamed_rows(p->form);
    return round_up(ceil_div(best, divisor), 4);
}

static void arrange_one(const Form *form, const float *const *x, size_t tokens, float *out) {
    arrange(form, *x, out);
}

static const Multiplier by_vectors = {
    decodes_kind, 1, arranged_stride, arrange_one, item_rows, multiply,
};
