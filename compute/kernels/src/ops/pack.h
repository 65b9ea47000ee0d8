/* Packing bfloat16 rows into the layout of packed.h. */
#pragma once

#include <stdatomic.h>

#include "packed.h"
#include "rows.h"

typedef uint16_t Weight __attribute__((aligned(1), may_alias));
typedef uint8_t LowBytes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef uint32_t Nibbles __attribute__((vector_size(16), aligned(1), may_alias));

typedef struct {
    const Pack *op;
    const Tile *tile;
    atomic_size_t *used;
} Packing;

INLINE unsigned exponent_of(Weight weight) { return weight >> 7 & 255; }

/* The base of the exponent window that ends at the row's largest weight. */
INLINE unsigned top_window(const Weight *row, size_t cols) {
    vs largest = {0};
    for (size_t i = 0; i < cols; i += 2 * LANES) {
        vs sizes = (vs)load(row + i) & 0x7fff;
        largest = (vs)choose((vi)(sizes > largest), (vf)sizes, (vf)largest);
    }
    int16_t top = (WINDOW - 1) << 7;
    for (int i = 0; i < 2 * LANES; i++) top = largest[i] > top ? largest[i] : top;
    return exponent_of(top) - (WINDOW - 1);
}

/* The base of the window that holds the most weights. Slow, so only for rows with many escapes. */
FUNCTION unsigned fullest_window(const Weight *row, size_t cols) {
    uint32_t counts[256] = {0}, inside = 0, most = 0, best = 0;
    for (size_t i = 0; i < cols; i++) counts[exponent_of(row[i])]++;
    for (int top = 0; top < 256; top++) {
        inside += counts[top] - (top >= WINDOW ? counts[top - WINDOW] : 0);
        if (top >= WINDOW - 1 && inside > most) most = inside, best = top - (WINDOW - 1);
    }
    return best;
}

INLINE bool any_set(vus x) {
    uint64_t words[LANES / 2], found = 0;
    memcpy(words, &x, sizeof x);
    UNROLL for (int i = 0; i < LANES / 2; i++) found |= words[i];
    return found;
}

/* Writes a row's codes, lists the blocks that have escapes in `marked`, and returns their count. */
FUNCTION size_t encode_row(const Weight *row, size_t cols, unsigned base, uint8_t *codes,
                           uint32_t *marked) {
    size_t count = 0;
    for (size_t block = 0; block < cols / BLOCK; block++, codes += PACKED_BLOCK_BYTES) {
        vus outside = {0};
        union { vu whole; Nibbles parts[LANES / 4]; } nibbles = {{0}};
        UNROLL for (int i = 0; i < PAIR_VECTORS; i++) {
            vus weights = (vus)load(row + block * BLOCK + 2 * LANES * i);
            vus above = (weights & 0x7fff) - (uint16_t)(base << 7);
            outside |= above >> 11;
            *(LowBytes *)(codes + 2 * LANES * i) = __builtin_convertvector(above, LowBytes);
            nibbles.whole |= (vu)((weights & 0x8000) | (above << 4 & 0x7000)) >> nibble_shifts(i);
        }
        Nibbles merged = {0};
        UNROLL for (int i = 0; i < LANES / 4; i++) merged |= nibbles.parts[i];
        *(Nibbles *)(codes + BLOCK) = merged;
        marked[count] = block;
        count += any_set(outside);
    }
    return count;
}

/* Counts the escapes in the marked blocks, and writes them to `out` unless it is NULL. */
FUNCTION size_t list_escapes(const Weight *row, unsigned base, const uint32_t *marked,
                             size_t blocks, Escape *out) {
    size_t count = 0;
    for (size_t i = 0; i < blocks; i++)
        for (size_t column = marked[i] * BLOCK; column < (marked[i] + 1) * BLOCK; column++) {
            if (exponent_of(row[column]) - base < WINDOW) continue;
            if (out) out[count] = column << 8 | exponent_of(row[column]);
            count++;
        }
    return count;
}

FUNCTION void pack_row(const void *job, size_t index, float *scratch) {
    const Packing *j = job;
    const Pack *op = j->op;
    size_t cols = op->form.cols, place = j->tile->first_row + index;
    const Weight *row = (const Weight *)j->tile->planes.at[0] + index * cols;
    uint8_t *codes = op->codes + place * op->form.row_bytes[0];
    uint32_t *marked = (uint32_t *)scratch;
    unsigned base = top_window(row, cols);
    size_t blocks = encode_row(row, cols, base, codes, marked);
    if (blocks > cols / 1024 + (cols >= 1024)) {
        base = fullest_window(row, cols);
        blocks = encode_row(row, cols, base, codes, marked);
    }
    size_t count = list_escapes(row, base, marked, blocks, NULL);
    size_t first = count ? atomic_fetch_add(j->used, count) : 0;
    if (first + count > op->capacity) return;
    list_escapes(row, base, marked, blocks, (Escape *)op->escapes + first);
    ((PackedHeader *)op->headers)[place] = (PackedHeader){first, count, base};
}

static size_t pack(Pool *pool, const Pack *op) {
    atomic_size_t used = op->used;
    for (const Tile *tile = op->tiles; tile < op->tiles + op->count; tile++)
        for_rows(pool, pack_row, &(Packing){op, tile, &used}, tile->rows, op->form.cols / 8);
    return used;
}
