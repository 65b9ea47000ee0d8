/* Bfloat16 in 12 bits, without loss: the layout, and how to read it. pack.h writes it.
 *
 * A weight keeps its sign and its 7 bits of mantissa. Its exponent is stored as a 4-bit offset from
 * a base that its row shares. A weight whose exponent is outside that window is an *escape*: a list
 * holds its true exponent. The planes are:
 *
 *   codes     48 bytes for each block of 32 weights. First comes each weight's low byte: the lowest
 *             bit of the exponent, and the mantissa. Then come eight 16-bit words. Word j has the
 *             other four bits of weights j, 8 + j, 16 + j and 24 + j, from its top down: the sign
 *             and three bits of exponent.
 *   headers   a PackedHeader for each row
 *   escapes   column << 8 | exponent, in 32 bits. Each row's are contiguous, in column order. */
#pragma once

#define PACKED_BLOCK_BYTES 48
#define WINDOW 16 /* exponents */

typedef struct __attribute__((packed, may_alias)) {
    uint32_t first_escape;
    uint32_t escapes : 24, base : 8;
} PackedHeader;

typedef uint32_t Escape __attribute__((aligned(1), may_alias));

typedef struct {
    vu base;                  /* the row's base, in the exponent field of both weights of a lane */
    const Escape *next, *end; /* the row's escapes that lie ahead */
    size_t next_block;        /* the next block that has an escape, or SIZE_MAX */
} Unpacker;

/* For each lane of a vector of pairs, the left shift that puts its nibbles atop their words. */
INLINE vu nibble_shifts(int vector) { return (lane_numbers() + vector * LANES) & ~3u; }

INLINE void find_next_block(Unpacker *u) {
    u->next_block = u->next < u->end ? (*u->next >> 8) / BLOCK : SIZE_MAX;
}

/* `row` points to the row to read. The clamps keep a corrupt header within the list of escapes. */
INLINE Unpacker open_packed(Planes row, size_t first_block) {
    PackedHeader header = *(const PackedHeader *)row.at[1];
    const Escape *list = (const Escape *)row.at[2];
    Unpacker u = {
        .base = (vu){0} + (uint32_t)header.base * 0x00800080,
        .next = list + least(header.first_escape, row.escapes),
        .end = list + least((size_t)header.first_escape + header.escapes, row.escapes),
    };
    for (find_next_block(&u); u.next_block < first_block; find_next_block(&u)) u.next++;
    return u;
}

/* Restores a block to plain bfloat16, two weights a lane. Blocks must be unpacked in order. */
INLINE void unpack_block(Unpacker *u, size_t block, const uint8_t *p, vu pairs[PAIR_VECTORS]) {
    vu nibbles = repeat16(p + BLOCK);
    UNROLL for (int i = 0; i < PAIR_VECTORS; i++) {
        /* The arithmetic shift leaves the sign on top, and brings the exponent's bits to 8..10. */
        vu high = (vu)((vs)(nibbles << nibble_shifts(i)) >> 4) & 0x87008700;
        pairs[i] = (high | (vu)widen_bytes(p + 2 * LANES * i)) + u->base;
    }
    while (__builtin_expect(u->next_block == block, 0)) {
        uint32_t escape = *u->next++, column = (escape >> 8) % BLOCK, shift = 7 + column % 2 * 16;
        UNROLL for (int i = 0; i < PAIR_VECTORS; i++) {
            vu field = (vu)(lane_numbers() + i * LANES == column / 2) & 255u << shift;
            pairs[i] = (pairs[i] & ~field) | (escape << shift & field);
        }
        find_next_block(u);
    }
}
