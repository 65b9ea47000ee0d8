/* Decoding MXFP4 into transposed tiles, with a row of weights in each lane.
 *
 * Loading a tile and multiplying by it take time for each of its rows. With the weights transposed,
 * one token's activations and sums are tiles of one row. The products and their order are the same.
 *
 * The lanes have different scales. So codes are looked up at the largest scale at which all are
 * finite, and their exponents then drop to their own. A subtraction that saturates keeps zeros. */
#pragma once

#include "tiles.h"

#define LINE_BLOCKS 4
#define TOP_SCALE 252
#define LEAST_SCALE 2 /* at which no weight is subnormal */

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

/* Gives how far each scale is below the top, as bytes [blocks / LINE_BLOCKS, SIDE, LINE_BLOCKS].
 * False if one is out of range. */
INLINE bool transpose_scales(const uint8_t *scales, size_t stride, size_t blocks, float *drops) {
    const size_t lines = blocks / LINE_BLOCKS;
    for (size_t r = 0; r < SIDE; r++, scales += stride)
        for (size_t i = 0; i < lines; i++)
            memcpy(drops + i * SIDE + r, scales + i * LINE_BLOCKS, LINE_BLOCKS);
    vu outside = {0};
    for (size_t i = 0; i < lines; i++, drops += SIDE) {
        Bytes drop = TOP_SCALE - (Bytes)load(drops);
        outside |= (vu)(drop > TOP_SCALE - LEAST_SCALE);
        store(drops, (vf)drop);
    }
    return !_mm512_test_epi32_mask((__m512i)outside, (__m512i)outside);
}

/* Each vector gets one 32-bit word of every row's next LINE_BLOCKS blocks. */
INLINE void load_transposed(const uint8_t *p, size_t stride, vf codes[SIDE]) {
    UNROLL for (int r = 0; r < SIDE; r++, p += stride) codes[r] = load(p);
    transpose(codes);
}

/* Minus zero becomes zero, which changes no sum. */
INLINE vus top_weights(void) {
    vus table = (vus)_mm512_broadcast_i64x4(load256((const uint8_t *)mxfp4_words[TOP_SCALE]));
    return table & (vus)(table != 0x8000);
}

/* One of those blocks, with its pairs in the order of `decode_mxfp4_pairs`. */
INLINE void decode_transposed(vus table, const vf codes[SIDE], vf drops, int block, vf out[SIDE]) {
    /* Copies the block's byte of each lane into both of the lane's words. */
    const vu places = (lane_numbers() % 4 * 4 + block) * 0x00010001 | 0x80008000;
    const vu drop = (vu)_mm512_shuffle_epi8((__m512i)drops, (__m512i)places) << 7;
    UNROLL for (int i = 0; i < SIDE; i++) {
        vu nibbles = (vu)codes[4 * block + i % 4] >> i / 4 * 4;
        __m512i top = _mm512_permutexvar_epi16((__m512i)nibbles, (__m512i)table);
        out[i] = (vf)_mm512_subs_epu16(top, (__m512i)drop);
    }
}
