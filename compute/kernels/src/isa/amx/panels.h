/* Products with many tokens, for which a panel of weights is decoded once. */
#pragma once

#include "tiles.h"

/* A panel is two tiles high, and fills two thirds of the L1 cache. Each step multiplies it by two
 * tiles of activations from the L2 cache, into four tiles of sums. */
#define HEIGHT (2 * SIDE)
#define PANEL_BLOCKS 16
#define PANEL_FLOATS (2 * PANEL_BLOCKS * TILE_FLOATS)
#define ITEM_ROWS 128 /* that share each read of the activations from beyond the L2 cache */

_Static_assert(PANEL_FLOATS + ITEM_ROWS * MAX_TOKENS + SCALE_FLOATS <= SCRATCH_FLOATS, "panel");

#define EIGHT(x) {x, x, x, x, x, x, x, x}
static const Configuration squares = {.palette = 1, .row_bytes = EIGHT(LINE), .rows = EIGHT(SIDE)};

/* Decoding a row takes about as long as a step, so both prefetch the same number of lines. */
typedef struct {
    Prefetcher next;
    size_t lines;
} Pace;

INLINE void keep_pace(Pace *pace) {
    for (size_t i = 0; i < pace->lines; i++) prefetch_line(&pace->next);
}

/* Gives [2, PANEL_BLOCKS] tiles. The last row stands in for any past the item's end. */
INLINE void decode_tiles(Kind kind, Item item, size_t block, size_t blocks, float *room,
                         float *panel, Pace *pace) {
    const Form form = *item.product->form;
    const Planes planes = item.product->planes;
    for (size_t r = 0; r < HEIGHT; r++) {
        float *out = panel + r / SIDE * PANEL_FLOATS / 2 + r % SIDE * LANES;
        size_t row = least(item.first + r, item.end - 1);
        decode_row_as(kind, &form, planes, row, block, blocks, room, out, SIDE);
        keep_pace(pace);
    }
}

/* Adds a panel's product with one or two runs, from `token`, to sums [runs, 2] tiles. */
INLINE void multiply_runs(bool two, const Product *p, size_t token, size_t block, size_t blocks,
                          const float *panel, float *sums, Pace *pace) {
    size_t stride = arranged_stride(p->form), left = p->tokens - token;
    size_t width = two ? SIDE : left, second_width = two ? least(SIDE, left - SIDE) : 0;
    const float *x = p->x + token * stride;
    if (block) {
        _tile_loadd(0, sums, LINE);
        _tile_loadd(1, sums + TILE_FLOATS, LINE);
        if (two) _tile_loadd(2, sums + 2 * TILE_FLOATS, LINE);
        if (two) _tile_loadd(3, sums + 3 * TILE_FLOATS, LINE);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        if (two) _tile_zero(2);
        if (two) _tile_zero(3);
    }
    for (size_t at = block * SIDE; blocks--; at += SIDE, panel += TILE_FLOATS) {
        /* The streaming hint keeps the activations from evicting the panel. */
        _tile_stream_loadd(6, x + at * width, width * sizeof(float));
        _tile_loadd(4, panel, LINE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(5, panel + PANEL_FLOATS / 2, LINE);
        _tile_dpbf16ps(1, 5, 6);
        if (two) {
            const float *second = x + SIDE * stride + at * second_width;
            _tile_stream_loadd(7, second, second_width * sizeof(float));
            _tile_dpbf16ps(2, 4, 7);
            _tile_dpbf16ps(3, 5, 7);
        }
        keep_pace(pace);
    }
    _tile_stored(0, sums, LINE);
    _tile_stored(1, sums + TILE_FLOATS, LINE);
    if (two) _tile_stored(2, sums + 2 * TILE_FLOATS, LINE);
    if (two) _tile_stored(3, sums + 3 * TILE_FLOATS, LINE);
}

/* The rows of an item that one panel holds. */
static inline Item panel_at(Item item, size_t row) {
    return (Item){item.product, row, least(row + HEIGHT, item.end)};
}

/* The tile of sums for a row, counted from the item's first, and a token. */
static inline float *sums_at(float *totals, const Product *p, size_t row, size_t token) {
    size_t run = row / HEIGHT * ceil_div(p->tokens, SIDE) + token / SIDE;
    return totals + (2 * run + row / SIDE % 2) * TILE_FLOATS;
}

FUNCTION void write_results(Item item, float *totals) {
    const Product *p = item.product;
    for (size_t token = 0; token < p->tokens; token += SIDE)
        for (size_t row = item.first; row < item.end; row += SIDE) {
            const float *sums = sums_at(totals, p, row - item.first, token);
            vf tile[SIDE];
            UNROLL for (int i = 0; i < SIDE; i++) tile[i] = load(sums + i * SIDE);
            transpose(tile);
            for (size_t t = 0; t < least(SIDE, p->tokens - token); t++)
                store_part(out_row(p, token + t) + row, item.end - row, tile[t]);
        }
}

/* The panel after the one at `row` and `block`: down the item, and then to the right. */
INLINE Prefetcher next_panel(Item item, Item following, size_t row, size_t block) {
    if (row + HEIGHT < item.end)
        return prefetcher(panel_at(item, row + HEIGHT), block, PANEL_BLOCKS);
    block += PANEL_BLOCKS;
    if (block * BLOCK >= item.product->form->cols) item = following, block = 0;
    return prefetcher(panel_at(item, item.first), block, PANEL_BLOCKS);
}

FUNCTION void multiply_panels(Item item, Item following, float *scratch) {
    const Product *p = item.product;
    float *totals = scratch + PANEL_FLOATS, *room = totals + ITEM_ROWS * MAX_TOKENS;
    size_t blocks = ceil_div(p->form->cols, BLOCK);
    configure(&squares);
    for (size_t block = 0; block < blocks; block += PANEL_BLOCKS)
        for (size_t row = item.first; row < item.end; row += HEIGHT) {
            size_t count = least(PANEL_BLOCKS, blocks - block);
            size_t steps = count * ceil_div(p->tokens, 2 * SIDE);
            Pace pace = {next_panel(item, following, row, block)};
            pace.lines = ceil_div(pace.next.rows * ceil_div(pace.next.size, LINE), HEIGHT + steps);
            FOR_KIND(p->form->kind,
                     decode_tiles(KIND, panel_at(item, row), block, count, room, scratch, &pace))
            COMPILER_BARRIER();
            for (size_t t = 0; t < p->tokens; t += 2 * SIDE) {
                float *sums = sums_at(totals, p, row - item.first, t);
                if (t + SIDE < p->tokens)
                    multiply_runs(true, p, t, block, count, scratch, sums, &pace);
                else
                    multiply_runs(false, p, t, block, count, scratch, sums, &pace);
            }
            COMPILER_BARRIER();
        }
    write_results(item, totals);
}
