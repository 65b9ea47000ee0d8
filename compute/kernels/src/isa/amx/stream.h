/* Products with one run of tokens, which are multiplied as the weights stream past.
 *
 * An item is cut into SIDE equal parts, and a tile takes one row from each, from left to right. So
 * memory is read in SIDE sequential runs that last as long as the item, and sums stay in a tile.
 *
 * Loading a tile waits until the stores that wrote it have reached the cache. So each chunk of
 * blocks is multiplied while the next is decoded.
 *
 *   Tile   Holds
 *   0      sums [SIDE, tokens]
 *   4, 5   weights, in turns, since the CPU does not rename tiles
 *   6, 7   activations [SIDE pairs, tokens], in turns
 *   1      sums [1, SIDE], where the weights are transposed in place of the activations
 *   2, 3   activations [1, SIDE pairs] for those, in turns */
#pragma once

#include "fp8.h"
#include "mxfp4.h"

#define STREAM_AHEAD 384 /* bytes of each run that are prefetched */
#define STREAM_COLS (1 << 17)
#define CHUNK 4 /* blocks */
#define MXFP4_CHUNK 8 /* longer, because its blocks are so small */
#define X_AHEAD 4096 /* bytes of the activations, which another core has just written */

/* A thread's scratch. */
typedef struct {
    Configuration configuration;
    float sums[TILE_FLOATS];
    vf decoded[2 * SIDE * (MXFP4_CHUNK + 1)];
    float room[3 * STREAM_COLS / 2]; /* for SIDE rows' scales, or an item's tables */
} Stream;

_Static_assert(sizeof(Stream) <= SCRATCH_FLOATS * sizeof(float), "stream");
_Static_assert(CHUNK == TABLE_BLOCKS && CHUNK == LINE_BLOCKS, "chunk");

/* SIDE rows that lie `apart`, from `first`. */
typedef struct {
    const Product *product;
    size_t first, apart;
} Band;

static inline bool is_streamed(const Product *p) {
    return p->tokens <= SIDE && p->form->cols % BLOCK == 0 && p->form->cols <= STREAM_COLS;
}

INLINE Planes band_row(Band band, size_t row) {
    return skip_rows(band.product->form, band.product->planes, band.first + row * band.apart);
}

/* Prefetches a chunk of a quarter of the runs. Over the blocks of a chunk, each run has a turn. */
INLINE void prefetch_in_turn(Kind kind, const uint8_t *codes, size_t stride, size_t block) {
    uintptr_t at = (uintptr_t)codes + block / CHUNK * CHUNK * block_bytes(kind) + STREAM_AHEAD;
    at += block % CHUNK * (SIDE / CHUNK) * stride;
    UNROLL for (int r = 0; r < SIDE / CHUNK; r++)
        prefetch(at + r * stride, CHUNK * block_bytes(kind));
}

INLINE void add_block(const void *weights, size_t stride, const float *x, size_t tokens,
                      size_t block) {
    x += block * SIDE * tokens;
    COMPILER_BARRIER();
    if (block % 2) {
        _tile_loadd(7, x, tokens * sizeof(float));
        _tile_loadd(5, weights, stride);
        _tile_dpbf16ps(0, 5, 7);
    } else {
        _tile_loadd(6, x, tokens * sizeof(float));
        _tile_loadd(4, weights, stride);
        _tile_dpbf16ps(0, 4, 6);
    }
    COMPILER_BARRIER();
}

/* Plain bfloat16 is loaded as tiles from where it lies. */
INLINE void add_plain(Band band) {
    const Product p = *band.product;
    const uint8_t *codes = band_row(band, 0).at[0];
    const size_t blocks = p.form->cols / BLOCK, stride = band.apart * p.form->row_bytes[0];
    for (size_t block = 0; block < blocks; block++) {
        prefetch_in_turn(BF16, codes, stride, block);
        add_block(codes + block * LINE, stride, p.x, p.tokens, block);
    }
}

/* Decodes `count` of `chunk` blocks of a row, and moves the row's pointers past them. */
INLINE void decode_chunk(Kind kind, bool by_table, size_t chunk, const Form *form, Row *open,
                         size_t block, size_t count, vf *out) {
    Row row = *open; /* a copy that the stores cannot alias */
    prefetch((uintptr_t)row.codes + STREAM_AHEAD, chunk * block_bytes(kind));
    if (by_table) look_up_fp8(row.scales + block / TABLE_BLOCKS * TABLE_FLOATS, row.codes, out);
    UNROLL for (size_t i = 0; i < chunk; i++)
        if (!by_table && i < count)
            decode_operands(kind, form, &row, kind == MXFP4 ? i : block + i,
                            row.codes + i * block_bytes(kind), out + i);
    open->codes = row.codes + count * block_bytes(kind);
    if (kind == MXFP4) open->exponents = row.exponents + count;
    if (kind == PACKED) open->unpacker = row.unpacker;
}

INLINE void add_decoded(Kind kind, bool by_table, Band band, Row rows[SIDE], vf *decoded) {
    const Product p = *band.product;
    const Form form = *p.form;
    const size_t blocks = form.cols / BLOCK, chunk = kind == MXFP4 ? MXFP4_CHUNK : CHUNK;
    const size_t stride = chunk + 1; /* odd, for the cache's sets */
#define DECODED(block) (decoded + (block) / chunk % 2 * SIDE * stride + (block) % chunk)
#define ADD_NEXT() add_block(DECODED(added), stride * LINE, p.x, p.tokens, added), added++
    size_t added = 0;
    for (size_t block = 0; block < blocks; block += chunk) {
        vf *out = DECODED(block);
        for (size_t r = 0; r < SIDE; r++, out += stride) {
            if (by_table || block + chunk <= blocks)
                decode_chunk(kind, by_table, chunk, &form, rows + r, block, chunk, out);
            else
                decode_chunk(kind, by_table, chunk, &form, rows + r, block, blocks - block, out);
            if (block && (r + 1) % (SIDE / chunk) == 0) ADD_NEXT();
        }
    }
    while (added < blocks) ADD_NEXT();
#undef ADD_NEXT
#undef DECODED
}

INLINE void add_band(Kind kind, Band band, Stream *s) {
    const Product *p = band.product;
    const size_t blocks = p->form->cols / BLOCK;
    if (kind == BF16) return add_plain(band);
    Row rows[SIDE];
    for (size_t r = 0; r < SIDE; r++)
        rows[r] = open_row(kind, p->form, p->planes, band.first + r * band.apart, 0, blocks,
                           s->room + r * (blocks + LANES));
    add_decoded(kind, false, band, rows, s->decoded);
}

/* The room holds the tables of the item that starts at row `first`. */
INLINE void add_band_by_tables(Band band, size_t first, Stream *s) {
    Row rows[SIDE];
    for (size_t r = 0; r < SIDE; r++) {
        rows[r].codes = band_row(band, r).at[0];
        rows[r].scales = tables_of(band.product, first, band.first + r * band.apart, s->room);
    }
    add_decoded(FP8, true, band, rows, s->decoded);
}

INLINE void add_transposed_block(const vf *decoded, const float *x, size_t block) {
    decoded += block % (2 * CHUNK) * SIDE;
    COMPILER_BARRIER();
    if (block % 2) {
        _tile_loadd(3, x + block * SIDE, LINE);
        _tile_loadd(5, decoded, LINE);
        _tile_dpbf16ps(1, 3, 5);
    } else {
        _tile_loadd(2, x + block * SIDE, LINE);
        _tile_loadd(4, decoded, LINE);
        _tile_dpbf16ps(1, 2, 4);
    }
    COMPILER_BARRIER();
}

/* Gives the sums of MXFP4 and one token, unless it returns false. */
FUNCTION bool multiply_transposed(Band band, Stream *s) {
    const Form *form = band.product->form;
    const Planes planes = band_row(band, 0);
    const size_t blocks = form->cols / BLOCK, stride = band.apart * form->row_bytes[0];
    const float *x = band.product->x;
    if (!transpose_scales(planes.at[1], band.apart * blocks, blocks, s->room)) return false;
    const vus table = top_weights();
    _tile_zero(1);
    for (size_t block = 0; block < blocks; block += CHUNK) {
        vf codes[SIDE], drops = load(s->room + block / CHUNK * SIDE);
        load_transposed(planes.at[0] + block * block_bytes(MXFP4), stride, codes);
        vf *out = s->decoded + block % (2 * CHUNK) * SIDE;
        UNROLL for (int i = 0; i < CHUNK; i++) {
            prefetch_in_turn(MXFP4, planes.at[0], stride, block / CHUNK * CHUNK + i);
            decode_transposed(table, codes, drops, i, out + i * SIDE);
            if (block) add_transposed_block(s->decoded, x, block / CHUNK * CHUNK - CHUNK + i);
        }
    }
    for (size_t block = blocks - CHUNK; block < blocks; block++)
        add_transposed_block(s->decoded, x, block);
    _tile_stored(1, s->sums, LINE);
    return true;
}

/* Prefetches the scales or headers of a band. */
INLINE void prefetch_scales(Band band) {
    const Form *form = band.product->form;
    for (size_t r = 0; form->planes > 1 && r < SIDE; r++)
        prefetch((uintptr_t)band_row(band, r).at[1], form->row_bytes[1] + LINE - 1);
}

/* Multiplies SIDE times `apart` rows, from `first`. */
FUNCTION void stream(const Product *p, size_t first, size_t apart, Stream *s) {
    const Form *form = p->form;
    const size_t tokens = p->tokens, narrow = tokens * sizeof(float);
    const bool by_tables = has_tables(form);
    const bool transposed = form->kind == MXFP4 && tokens == 1 && form->cols % (CHUNK * BLOCK) == 0;
    Band band = {p, first, apart};
    prefetch_scales(band);
    for (size_t r = 0; r < SIDE; r++) prefetch((uintptr_t)band_row(band, r).at[0], STREAM_AHEAD);
    prefetch((uintptr_t)p->x, least(X_AHEAD, form->cols / 2 * narrow));
    s->configuration = (Configuration){
        .palette = 1,
        .row_bytes = {narrow, LINE, LINE, LINE, LINE, LINE, narrow, narrow},
        .rows = {SIDE, 1, 1, 1, SIDE, SIDE, SIDE, SIDE},
    };
    configure(&s->configuration);
    if (by_tables) fill_tables(p, first, first + SIDE * apart, s->room);
    for (; band.first < first + apart; band.first++) {
        if (!by_tables && band.first + 1 < first + apart)
            prefetch_scales((Band){p, band.first + 1, apart});
        if (!transposed || !multiply_transposed(band, s)) {
            _tile_zero(0);
            if (by_tables)
                add_band_by_tables(band, first, s);
            else
                FOR_KIND(form->kind, add_band(KIND, band, s))
            _tile_stored(0, s->sums, narrow);
        }
        COMPILER_BARRIER();
        for (size_t t = 0; t < tokens; t++) {
            float *out = out_row(p, t) + band.first;
            for (size_t r = 0; r < SIDE; r++) out[r * apart] = s->sums[r * tokens + t];
        }
    }
}
