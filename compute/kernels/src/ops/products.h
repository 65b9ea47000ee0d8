/* Encoded weights times arranged activations.
 *
 * With few rows of activations, memory is the limit: weights are decoded in registers as they
 * stream past. With more, a panel of them is decoded into the cache once and used for all rows. */
#pragma once

#include "decode.h"
#include "tiles.h"

#define STREAM_TOKENS 4
#define STREAM_ROWS 2
#define STREAM_AHEAD 768 /* bytes */
#define STREAM_ITEM_BYTES (256 * 1024)
#define MAX_TOKENS 256 /* in one product; this bounds the working memory */
#define MAX_PRODUCTS 64
#define PANEL_STRIDE (PANEL_COLS + 16)

_Static_assert(PANEL_ROWS * (PANEL_STRIDE + MAX_TOKENS) + SCALE_FLOATS <= SCRATCH_FLOATS, "panel");
_Static_assert(STREAM_ROWS * SCALE_FLOATS <= SCRATCH_FLOATS, "stream");

typedef struct {
    const Form *form;
    Planes planes;
    size_t rows;
    const float *x; /* arranged */
    size_t tokens;
    float *out;
    size_t out_stride;
    const intptr_t *out_rows; /* where each token's result goes; NULL for in order */
} Product;

/* Products that the threads share as one job. */
typedef struct {
    Product products[MAX_PRODUCTS];
    size_t item_rows[MAX_PRODUCTS];
    size_t ends[MAX_PRODUCTS]; /* the items up to and including each product's */
    size_t count;
} Batch;

INLINE float *out_row(const Product *p, size_t token) {
    return p->out + (p->out_rows ? (size_t)p->out_rows[token] : token) * p->out_stride;
}

/* Splits `tokens` into the fewest pieces that fit, and of nearly one size. */
static inline size_t piece_tokens(size_t tokens) {
    return tokens ? ceil_div(tokens, ceil_div(tokens, MAX_TOKENS)) : 1;
}

INLINE void stream_step(int n, int chains, const vf w[BLOCK_VECTORS], const float *x,
                        size_t x_stride, vf total[STREAM_TOKENS][4]) {
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
        UNROLL for (int t = 0; t < n; t++)
            total[t][i % chains] =
                madd(w[i], load(x + t * x_stride + i * LANES), total[t][i % chains]);
    }
}

INLINE void stream_as(Kind kind, int n, const Product *p, size_t first, size_t end,
                      float *scratch) {
    const Form *form = p->form;
    /* Independent sums for each output, to hide the latency of adding. */
    const int chains = least(4 / n, BLOCK_VECTORS);
    const size_t blocks = form->cols / BLOCK, x_stride = arranged_stride(form);
    /* Each row of a pair comes from its own half, so that memory is read in two straight runs. */
    const size_t apart = ceil_div(end - first, STREAM_ROWS);
    for (size_t row = first; row < first + apart; row++) {
        Planes rows[STREAM_ROWS];
        vf total[STREAM_ROWS][STREAM_TOKENS][4], w[BLOCK_VECTORS];
        UNROLL for (int r = 0; r < STREAM_ROWS; r++) {
            rows[r] = open_row(kind, form, p->planes, least(row + r * apart, end - 1), 0, blocks,
                               scratch + r * 2 * blocks);
            UNROLL for (int i = 0; i < n * chains; i++) total[r][i / chains][i % chains] = splat(0);
        }
        const float *x = p->x;
        for (size_t block = 0; block < blocks; block++, x += BLOCK) {
            UNROLL for (int r = 0; r < STREAM_ROWS; r++) {
                prefetch((uintptr_t)rows[r].at[0] + block * block_bytes(kind) + STREAM_AHEAD,
                         block_bytes(kind));
                decode_block(kind, form, rows[r], block, w);
                stream_step(n, chains, w, x, x_stride, total[r]);
            }
        }
        UNROLL for (int r = 0; r < STREAM_ROWS; r++) {
            if (kind <= F32 && form->cols % BLOCK) {
                decode_last_block(kind, form, rows[r], w);
                stream_step(n, chains, w, x, x_stride, total[r]);
            }
            UNROLL for (int t = 0; t < n; t++) {
                UNROLL for (int i = 1; i < chains; i++) total[r][t][0] += total[r][t][i];
                out_row(p, t)[least(row + r * apart, end - 1)] = sum(total[r][t][0]);
            }
        }
    }
}

FUNCTION void stream(const Product *p, size_t first, size_t end, float *scratch) {
    switch (p->tokens) {
    case 1: FOR_KIND(p->form->kind, stream_as(KIND, 1, p, first, end, scratch)) break;
    case 2: FOR_KIND(p->form->kind, stream_as(KIND, 2, p, first, end, scratch)) break;
    case 3: FOR_KIND(p->form->kind, stream_as(KIND, 3, p, first, end, scratch)) break;
    case 4: FOR_KIND(p->form->kind, stream_as(KIND, 4, p, first, end, scratch)) break;
    }
}

FUNCTION void panel(const Product *p, size_t first, size_t end, float *scratch) {
    const Form *form = p->form;
    float *totals = scratch + PANEL_ROWS * PANEL_STRIDE, *room = totals + PANEL_ROWS * MAX_TOKENS;
    size_t rows = end - first, blocks = ceil_div(form->cols, BLOCK);
    size_t step = ceil_div(blocks, ceil_div(blocks, PANEL_COLS / BLOCK));
    memset(totals, 0, p->tokens * PANEL_ROWS * sizeof(float));
    for (size_t block = 0; block < blocks; block += step) {
        size_t count = least(step, blocks - block), stride = count * BLOCK + 16;
        for (size_t r = 0; r < rows; r++)
            decode_row(form, p->planes, first + r, block, count, room, scratch + r * stride);
        add_dots((Rows){p->x + block * BLOCK, arranged_stride(form), p->tokens},
                 (Rows){scratch, stride, rows}, count * BLOCK, totals, PANEL_ROWS);
    }
    for (size_t t = 0; t < p->tokens; t++)
        memcpy(out_row(p, t) + first, totals + t * PANEL_ROWS, rows * sizeof(float));
}

FUNCTION void product_item(const void *job, size_t item, float *scratch) {
    const Batch *batch = job;
    size_t index = 0;
    while (item >= batch->ends[index]) index++;
    const Product *p = &batch->products[index];
    size_t rows = batch->item_rows[index];
    size_t first = (item - (index ? batch->ends[index - 1] : 0)) * rows;
    size_t end = least(first + rows, p->rows);
    if (p->tokens > STREAM_TOKENS)
        panel(p, first, end, scratch);
    else
        stream(p, first, end, scratch);
}

/* Cuts the products into items of 1/divisor of the most efficient size, and counts them. */
static size_t batch_cut(Batch *batch, size_t divisor) {
    size_t items = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const Product *p = &batch->products[i];
        size_t streamed = ceil_div(STREAM_ITEM_BYTES, p->form->row_bytes[0]);
        size_t best = p->tokens > STREAM_TOKENS ? PANEL_ROWS : streamed;
        batch->item_rows[i] = round_up(ceil_div(best, divisor), 4);
        batch->ends[i] = items += ceil_div(p->rows, batch->item_rows[i]);
    }
    return items;
}

static void batch_run(Pool *pool, Batch *batch) {
    size_t items = batch_cut(batch, 1);
    for (size_t divisor = 2; divisor <= 8 && items < 2 * pool_threads(pool); divisor *= 2)
        items = batch_cut(batch, divisor);
    pool_run(pool, product_item, batch, items);
    batch->count = 0;
}

static void batch_add(Pool *pool, Batch *batch, Product p) {
    if (batch->count == MAX_PRODUCTS) batch_run(pool, batch);
    batch->products[batch->count++] = p;
}
