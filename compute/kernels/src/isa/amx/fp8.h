/* Decoding FP8 by table, where 128 by 128 weights share a scale.
 *
 * A table has what `decode_operands` gives each code without its sign: 128 low bytes, and then 128
 * high bytes. Looking them up takes a third of the vector operations of converting and scaling. */
#pragma once

#include "tiles.h"

#define TABLE_SHIFT 7
#define TABLE_CODES (1 << TABLE_SHIFT)
#define TABLE_BLOCKS (TABLE_CODES / BLOCK)
#define TABLE_FLOATS (TABLE_CODES / 2)

static inline bool has_tables(const Form *form) {
    return form->kind == FP8 && form->row_shift == TABLE_SHIFT && form->cols % TABLE_CODES == 0;
}

/* Where a row's tables are, among those of the rows from `first`. */
INLINE float *tables_of(const Product *p, size_t first, size_t row, float *tables) {
    size_t top = p->planes.first_row;
    size_t below = ((top + row) >> TABLE_SHIFT) - ((top + first) >> TABLE_SHIFT);
    return tables + below * p->form->cols / TABLE_CODES * TABLE_FLOATS;
}

/* Makes the tables of the rows from `first` to `end`. The scales are widened behind them. */
FUNCTION void fill_tables(const Product *p, size_t first, size_t end, float *tables) {
    const Form form = *p->form;
    const size_t blocks = form.cols / BLOCK, top = p->planes.first_row;
    uint8_t codes[TABLE_CODES], places[2][LINE];
    for (int i = 0; i < TABLE_CODES; i++) codes[i] = i;
    for (int i = 0; i < LINE; i++) places[0][i] = 2 * i, places[1][i] = 2 * i + 1;
    for (size_t at = first; at < end; at += TABLE_CODES - (top + at) % TABLE_CODES) {
        float *out = tables_of(p, first, at, tables);
        Row row = open_row(FP8, &form, p->planes, at, 0, blocks, out + form.cols / 2);
        for (size_t block = 0; block < blocks; block += TABLE_BLOCKS, out += TABLE_FLOATS) {
            vf words[TABLE_BLOCKS];
            UNROLL for (int i = 0; i < TABLE_BLOCKS; i++)
                decode_operands(FP8, &form, &row, block, codes + i * BLOCK, words + i);
            UNROLL for (int i = 0; i < 4; i++)
                store(out + i * LANES,
                      (vf)_mm512_permutex2var_epi8((__m512i)words[i % 2 * 2],
                                                   (__m512i)load(places[i / 2]),
                                                   (__m512i)words[i % 2 * 2 + 1]));
        }
    }
}

INLINE __m512i look_up_bytes(const float *table, __m512i codes) {
    return _mm512_permutex2var_epi8((__m512i)load(table), codes, (__m512i)load(table + LANES));
}

INLINE void look_up_fp8(const float *table, const uint8_t *p, vf out[TABLE_BLOCKS]) {
    UNROLL for (int i = 0; i < TABLE_BLOCKS; i += 2) {
        /* Each 16 bytes get eight codes of either block, as interleaving wants them. */
        vu codes = (vu)load(p + i * BLOCK);
        codes = SHUFFLE(codes, codes, 0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
        __m512i low = look_up_bytes(table, (__m512i)codes);
        vu high = (vu)look_up_bytes(table + 2 * LANES, (__m512i)codes) ^ (codes & 0x80808080);
        out[i] = (vf)_mm512_unpacklo_epi8(low, (__m512i)high);
        out[i + 1] = (vf)_mm512_unpackhi_epi8(low, (__m512i)high);
    }
}
