/* Decoding weights to float32, a block at a time.
 *
 * Putting decoded weights back in column order would cost more than decoding them. They stay in
 * the order that falls out, and `arrange` puts the activations in that order, once a product. */
#pragma once

/* Runs `call` with a constant KIND, so that each encoding gets a loop of its own. */
#define KIND_CASE(kind, call) case kind: { const Kind KIND = kind; call; } break;
#define FOR_KIND(kind, call)                                                                       \
    switch (kind) {                                                                                \
        KIND_CASE(BF16, call) KIND_CASE(F16, call) KIND_CASE(F32, call)                            \
        KIND_CASE(MXFP4, call) KIND_CASE(AFFINE4, call) KIND_CASE(AFFINE8, call)                   \
    }

INLINE int weight_bits(Kind kind) {
    return kind == F32 ? 32 : kind <= F16 ? 16 : kind == AFFINE8 ? 8 : 4;
}

INLINE size_t block_bytes(Kind kind) { return BLOCK * weight_bits(kind) / 8; }

/* Consecutive columns that are loaded into one lane, and then shifted out into a vector each. */
INLINE int lane_fields(Kind kind) {
    int fit = 32 / weight_bits(kind);
    return kind == F16 ? 1 : fit < BLOCK_VECTORS ? fit : BLOCK_VECTORS;
}

INLINE int block_column(Kind kind, int place) {
    if (kind == MXFP4) return mxfp4_column(place);
    int fields = lane_fields(kind), vector = place / LANES;
    return (vector / fields * LANES + place % LANES) * fields + vector % fields;
}

INLINE Planes skip_rows(const Form *form, Planes planes, size_t rows) {
    UNROLL for (int i = 0; i < 3; i++)
        if (form->row_bytes[i]) planes.at[i] += rows * form->row_bytes[i];
    return planes;
}

/* LANES floats, in column order. */
INLINE vf load_floats(Kind kind, const uint8_t *p) {
    return kind == BF16 ? (vf)(widen16(p) << 16) : kind == F16 ? load_f16(p) : load(p);
}

/* Part of a float row, in column order. */
FUNCTION void widen_row(Kind kind, const uint8_t *p, size_t size, float *out) {
    size_t item = weight_bits(kind) / 8, i = 0;
    for (; i + LANES <= size; i += LANES) store(out + i, load_floats(kind, p + i * item));
    if (i < size) {
        uint8_t padded[4 * LANES] = {0};
        memcpy(padded, p + i * item, (size - i) * item);
        store_part(out + i, size - i, load_floats(kind, padded));
    }
}

#define SCALE_FLOATS (2 * MAX_COLS / BLOCK)

/* A row to decode some blocks of. An affine row's scales and biases become float32, in `room`. */
INLINE Planes open_row(Kind kind, const Form *form, Planes planes, size_t index, size_t first_block,
                       size_t blocks, float *room) {
    Planes row = skip_rows(form, planes, index);
    if (kind < AFFINE4) return row;
    size_t first = first_block * BLOCK >> form->group_shift;
    size_t end = (((first_block + blocks) * BLOCK - 1) >> form->group_shift) + 1;
    for (int i = 1; i < 3; i++, room += form->cols >> form->group_shift) {
        const uint8_t *from = row.at[i] + first * weight_bits(form->scale_kind) / 8;
        widen_row(form->scale_kind, from, end - first, room + first);
        row.at[i] = (const uint8_t *)room;
    }
    return row;
}

INLINE vu load_lanes(const uint8_t *p, int lane_bits) {
#if LANES == 16
    if (lane_bits == 8) return widen8(p);
#endif
    return lane_bits == 16 ? widen16(p) : (vu)load(p);
}

INLINE void decode_block(Kind kind, const Form *form, Planes row, size_t block,
                         vf out[BLOCK_VECTORS]) {
    const int bits = weight_bits(kind), fields = lane_fields(kind);
    const uint8_t *p = row.at[0] + block * block_bytes(kind);
    if (kind == MXFP4) {
        decode_mxfp4(p, row.at[1][block], out);
    } else if (kind == BF16) {
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i += 2) {
            vu pairs = (vu)load(p + 2 * LANES * i);
            out[i] = (vf)(pairs << 16);
            out[i + 1] = (vf)(pairs & 0xffff0000);
        }
    } else if (kind <= F32) {
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++)
            out[i] = load_floats(kind, p + i * LANES * bits / 8);
    } else {
        size_t group = block * BLOCK >> form->group_shift;
        vf scale = splat(((const float *)row.at[1])[group]);
        vf bias = splat(((const float *)row.at[2])[group]);
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
            vu lanes = load_lanes(p + (i - i % fields) * LANES * bits / 8, fields * bits);
            vu codes = lanes >> (i % fields * bits) & (bits == 4 ? 15u : 255u);
            out[i] = madd(__builtin_convertvector((vi)codes, vf), scale, bias);
        }
    }
}

/* Only a float row can end in part of a block. This pads it with zeros. */
INLINE void decode_last_block(Kind kind, const Form *form, Planes row, vf out[BLOCK_VECTORS]) {
    uint8_t padded[4 * BLOCK] = {0};
    size_t whole = form->cols / BLOCK * block_bytes(kind);
    memcpy(padded, row.at[0] + whole, form->row_bytes[0] - whole);
    decode_block(kind, form, (Planes){{padded}}, 0, out);
}

INLINE void prefetch(uintptr_t address, size_t bytes) {
    UNROLL for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)(address + i));
}

INLINE void decode_row_as(Kind kind, const Form *shared, Planes planes, size_t index, size_t first,
                          size_t blocks, float *room, float *out) {
    const Form form = *shared; /* a copy that the stores cannot alias */
    Planes row = open_row(kind, &form, planes, index, first, blocks, room);
    uintptr_t ahead = (uintptr_t)row.at[0] + 4 * form.row_bytes[0];
    size_t end = first + blocks, whole = least(end, form.cols / BLOCK);
    vf w[BLOCK_VECTORS];
    for (size_t block = first; block < whole; block++, out += BLOCK) {
        prefetch(ahead + block * block_bytes(kind), block_bytes(kind));
        decode_block(kind, &form, row, block, w);
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) store(out + i * LANES, w[i]);
    }
    if (kind <= F32 && whole < end) {
        decode_last_block(kind, &form, row, w);
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) store(out + i * LANES, w[i]);
    }
}

FUNCTION void decode_row(const Form *form, Planes planes, size_t index, size_t first, size_t blocks,
                         float *room, float *out) {
    FOR_KIND(form->kind, decode_row_as(KIND, form, planes, index, first, blocks, room, out))
}

/* The extra cache line keeps rows of a round length out of each other's cache sets. */
static inline size_t arranged_stride(const Form *form) { return round_up(form->cols, BLOCK) + 16; }

INLINE void arrange_as(Kind kind, const float *restrict x, size_t cols, float *restrict out) {
    for (; cols >= BLOCK; cols -= BLOCK, x += BLOCK, out += BLOCK) {
        UNROLL for (int i = 0; i < BLOCK; i++) out[i] = x[block_column(kind, i)];
    }
    for (int i = 0; cols && i < BLOCK; i++) {
        size_t column = block_column(kind, i);
        out[i] = column < cols ? x[column] : 0;
    }
}

/* One row of activations, in the order of the decoded weights and padded to whole blocks. */
FUNCTION void arrange(const Form *form, const float *x, float *out) {
    FOR_KIND(form->kind, arrange_as(KIND, x, form->cols, out))
}
