/* Products that the threads share as one job, and the interface of what multiplies them. */
#pragma once

#include "decode.h"
#include "tiles.h"

#define MAX_TOKENS 256 /* in one product; this bounds the working memory */
#define MAX_PRODUCTS 64
#define MAX_RUN 16
#define STREAM_TOKENS 4 /* with no more, memory bandwidth is the limit */
#define STREAM_ITEM_BYTES (256 * 1024)

/* Weights that pass through the caller's cache evict the interpreter, which then runs a third
 * slower. With this many threads, that costs more than the caller's help with a short job gains. */
#define SPARING_THREADS 12
#define SHORT_JOB_BYTES (2 << 20) /* for each thread */

typedef struct {
    const Multiplier *by;
    const Form *form;
    Planes planes;
    size_t rows;
    const float *x; /* arranged */
    size_t tokens;
    float *out;
    size_t out_stride;
    const intptr_t *out_rows; /* where each token's result goes; NULL for in order */
} Product;

/* Rows of a product that one thread works through. */
typedef struct {
    const Product *product;
    size_t first, end;
} Item;

struct Multiplier {
    bool (*reads)(Kind);
    /* A product's tokens are arranged in runs of this many, of which the last may be shorter. */
    size_t run;
    size_t (*stride)(const Form *); /* the floats that each arranged token takes */
    void (*arrange)(const Form *, const float *const *x, size_t tokens, float *out);
    /* The rows of an item that has 1/divisor of the most efficient size. */
    size_t (*item_rows)(const Product *, size_t divisor);
    /* `following` is the item that this thread will probably take next. */
    void (*multiply)(Item item, Item following, float *scratch);
};

typedef struct {
    Product products[MAX_PRODUCTS];
    size_t item_rows[MAX_PRODUCTS];
    size_t ends[MAX_PRODUCTS]; /* the cumulative count of items, through each product */
    size_t count, threads;
} Batch;

INLINE float *out_row(const Product *p, size_t token) {
    return p->out + (p->out_rows ? (size_t)p->out_rows[token] : token) * p->out_stride;
}

/* The size that splits `tokens` into the fewest nearly equal pieces of at most MAX_TOKENS. */
static inline size_t piece_tokens(size_t tokens) {
    return tokens ? ceil_div(tokens, ceil_div(tokens, MAX_TOKENS)) : 1;
}

/* The best rows for an item where memory bandwidth is the limit. */
static inline size_t streamed_rows(const Form *form) {
    return ceil_div(STREAM_ITEM_BYTES, form->row_bytes[0]);
}

INLINE uintptr_t first_code(Item item) {
    return (uintptr_t)item.product->planes.at[0] + item.first * item.product->form->row_bytes[0];
}

/* A prefetcher for up to `blocks` blocks of an item's encoded weights, from `block`. */
INLINE Prefetcher prefetcher(Item item, size_t block, size_t blocks) {
    const Form *form = item.product->form;
    size_t bytes = block_bytes(form->kind), stride = form->row_bytes[0];
    uintptr_t at = first_code(item) + block * bytes;
    size_t size = least(blocks * bytes, stride - block * bytes);
    return (Prefetcher){at, at + size, item.end - item.first, stride, size};
}

static inline Item batch_item(const Batch *batch, size_t item) {
    size_t index = 0;
    while (index + 1 < batch->count && item >= batch->ends[index]) index++;
    const Product *p = &batch->products[index];
    size_t rows = batch->item_rows[index];
    size_t first = least((item - (index ? batch->ends[index - 1] : 0)) * rows, p->rows);
    return (Item){p, first, least(first + rows, p->rows)};
}

static inline void product_item(const void *job, size_t number, float *scratch) {
    const Batch *batch = job;
    Item item = batch_item(batch, number);
    item.product->by->multiply(item, batch_item(batch, number + batch->threads), scratch);
}

/* Cuts the products into items, and counts them. */
static inline size_t batch_cut(Batch *batch, size_t divisor) {
    size_t items = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const Product *p = &batch->products[i];
        batch->item_rows[i] = p->by->item_rows(p, divisor);
        batch->ends[i] = items += ceil_div(p->rows, batch->item_rows[i]);
    }
    return items;
}

FUNCTION void batch_run(Pool *pool, Batch *batch) {
    size_t bytes = 0, threads = pool_threads(pool);
    bool streams = true;
    for (const Product *p = batch->products; p < batch->products + batch->count; p++) {
        bytes += p->rows * p->form->row_bytes[0];
        streams &= p->tokens <= STREAM_TOKENS;
    }
    threads -= streams && threads >= SPARING_THREADS && bytes <= threads * SHORT_JOB_BYTES;
    batch->threads = threads;

    /* Threads wait for the last item. Small ones cost a stream little, so it gets more of them. */
    size_t items = batch_cut(batch, 1);
    for (size_t divisor = 2; divisor <= 8; divisor *= 2)
        if (items < (streams && divisor <= 4 ? 10 : 2) * threads) items = batch_cut(batch, divisor);

    Reading reading = {.bytes = bytes, .threads = threads};
    if (batch->count == 1) {
        reading.at = (uintptr_t)batch->products->planes.at[0];
        reading.item_bytes = batch->item_rows[0] * batch->products->form->row_bytes[0];
    }
    pool_run_reading(pool, product_item, batch, items, reading);
    batch->count = 0;
}

static inline void batch_add(Pool *pool, Batch *batch, Product p) {
    if (batch->count == MAX_PRODUCTS) batch_run(pool, batch);
    batch->products[batch->count++] = p;
}
