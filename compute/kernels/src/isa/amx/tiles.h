/* The tiles' shapes, and the layout of activations. */
#pragma once

#include "../../ops/batch.h"

#define SIDE 16
#define TILE_FLOATS (SIDE * SIDE)
#define LINE 64

_Static_assert(SIDE <= MAX_RUN, "runs");

/* GCC does not know that loading a tile reads memory. */
#define COMPILER_BARRIER() __asm__ volatile("" ::: "memory")

typedef struct {
    _Alignas(LINE) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} Configuration;

/* Nor does it know that this reads all 64 bytes, so they must not be a local variable. */
INLINE void configure(const Configuration *configuration) {
    COMPILER_BARRIER();
    _tile_loadconfig(configuration);
    COMPILER_BARRIER();
}

/* First each square of four by four is transposed, and then the squares are. These shuffles need no
 * vector of indices, and overwrite no operand. */
INLINE void transpose(vf x[SIDE]) {
    vf y[SIDE];
    UNROLL for (int round = 0; round < 2; round++) {
        UNROLL for (int i = 0; i < SIDE; i += 2) {
            vf a = x[i - i % 4 / 2], b = x[i - i % 4 / 2 + 2];
            y[i] = SHUFFLE4(a, b, 0, 4, 1, 5);
            y[i + 1] = SHUFFLE4(a, b, 2, 6, 3, 7);
        }
        UNROLL for (int i = 0; i < SIDE; i++) x[i] = y[i];
    }
    UNROLL for (int round = 0; round < 2; round++) {
        UNROLL for (int i = 0; i < SIDE / 2; i++) {
            vf a = x[i + i / 4 * 4], b = x[i + i / 4 * 4 + 4];
            y[i] = SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27);
            y[i + 8] = SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 28, 29, 30, 31);
        }
        UNROLL for (int i = 0; i < SIDE; i++) x[i] = y[i];
    }
}

/* Gives [blocks, SIDE pairs, tokens]. If the run is short, a square tile's rows overlap, and its
 * spare columns make sums that nothing reads. The last row ends in the padding of the stride. */
FUNCTION void arrange_tiles(const Form *form, const float *const *x, size_t tokens, float *out) {
    if (tokens == 1) return arrange(form, *x, out);
    vf rows[SIDE] = {{0}};
    for (size_t block = 0; block * BLOCK < form->cols; block++) {
        for (size_t t = 0; t < tokens; t++) arrange_block(form, x[t], block, rows + t);
        vf pairs[SIDE];
        UNROLL for (int t = 0; t < SIDE; t++) pairs[t] = rows[t];
        transpose(pairs);
        UNROLL for (int i = 0; i < SIDE; i++, out += tokens) store(out, pairs[i]);
    }
}
