/* AVX512-BF16 and AMX, after the pseudocode in Intel's manual. All of them round to nearest even,
 * and take subnormal numbers as zero. */
#pragma once

#include <assert.h>
#include <stdint.h>
#include <string.h>

#define EMULATED static __attribute__((noinline, unused))

typedef float Floats8 __attribute__((vector_size(32)));
typedef uint32_t Words8 __attribute__((vector_size(32)));
typedef union {
    __m512 vector;
    Floats8 floats[2];
    Words8 words[2];
    uint32_t lanes[16];
    uint16_t halves[32];
} Register;

static inline Floats8 flushed(Words8 x) {
    return (Floats8)(x & ((Words8)((x & 0x7f800000) != 0) | 0x80000000));
}

/* One member of each pair: a·b + c. */
static inline Floats8 pair_fma(int odd, Words8 a, Words8 b, Floats8 c) {
    Floats8 x = flushed(odd ? a & 0xffff0000 : a << 16), y = flushed(odd ? b & 0xffff0000 : b << 16);
    return flushed((Words8)_mm256_fmadd_ps(x, y, flushed((Words8)c)));
}

EMULATED __m512 dot_pairs(Register c, Register a, Register b) {
    for (int i = 0; i < 2; i++)
        for (int odd = 1; odd >= 0; odd--)
            c.floats[i] = pair_fma(odd, a.words[i], b.words[i], c.floats[i]);
    return c.vector;
}

EMULATED __m512 convert_pairs(Register high, Register low) {
    Register out;
    for (int i = 0; i < 32; i++) {
        uint32_t x = i < 16 ? low.lanes[i] : high.lanes[i - 16], size = x & 0x7fffffff;
        out.halves[i] = size < 0x00800000   ? (x ^ size) >> 16
                        : size > 0x7f800000 ? x >> 16 | 0x40
                                            : (x + 0x7fff + (x >> 16 & 1)) >> 16;
    }
    return out.vector;
}

#undef _mm512_dpbf16_ps
#undef _mm512_cvtne2ps_pbh
#define AS_REGISTER(x) ((Register){(__m512)(x)})
#define _mm512_dpbf16_ps(c, a, b) dot_pairs(AS_REGISTER(c), AS_REGISTER(a), AS_REGISTER(b))
#define _mm512_cvtne2ps_pbh(high, low) convert_pairs(AS_REGISTER(high), AS_REGISTER(low))

/* Each thread has its own tiles, which fault until it configures them. */
typedef struct {
    int rows, bytes;
    Register at[16];
} EmulatedTile;

static _Thread_local EmulatedTile emulated_tiles[8];

EMULATED EmulatedTile *tile_number(int number) {
    assert(number < 8 && emulated_tiles[number].rows);
    return emulated_tiles + number;
}

EMULATED void release_tiles(void) { memset(emulated_tiles, 0, sizeof emulated_tiles); }

EMULATED void configure_tiles(const void *configuration) {
    const uint8_t *given = configuration;
    uint8_t known[64] = {1};
    release_tiles();
    for (int i = 0; i < 8; i++) {
        EmulatedTile *tile = emulated_tiles + i;
        tile->bytes = known[16 + 2 * i] = given[16 + 2 * i];
        tile->rows = known[48 + i] = given[48 + i];
        assert(tile->rows <= 16 && tile->bytes <= 64 && tile->bytes % 4 == 0);
        assert(!tile->rows == !tile->bytes);
    }
    assert(!memcmp(given, known, 64));
}

EMULATED void load_tile(EmulatedTile *tile, const void *base, size_t stride) {
    for (int row = 0; row < tile->rows; row++)
        memcpy(tile->at + row, (const char *)base + row * stride, tile->bytes);
}

EMULATED void store_tile(const EmulatedTile *tile, void *base, size_t stride) {
    for (int row = 0; row < tile->rows; row++)
        memcpy((char *)base + row * stride, tile->at + row, tile->bytes);
}

/* The even and the odd products are summed apart, so the bits are not those of VDPBF16PS. */
EMULATED void dot_tiles(EmulatedTile *c, const EmulatedTile *a, const EmulatedTile *b) {
    assert(c != a && c != b && a != b);
    assert(c->rows == a->rows && c->bytes == b->bytes && a->bytes == 4 * b->rows);
    for (int m = 0; m < c->rows; m++)
        for (int i = 0; 32 * i < c->bytes; i++) {
            Floats8 even = {0}, odd = {0}, *sums = c->at[m].floats + i;
            for (int k = 0; k < b->rows; k++) {
                even = pair_fma(0, a->at[m].lanes[k] + (Words8){0}, b->at[k].words[i], even);
                odd = pair_fma(1, a->at[m].lanes[k] + (Words8){0}, b->at[k].words[i], odd);
            }
            *sums = flushed((Words8)(*sums + flushed((Words8)(even + odd))));
        }
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig configure_tiles
#define _tile_release release_tiles
#define _tile_loadd(tile, base, stride) load_tile(tile_number(tile), base, stride)
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(tile, base, stride) store_tile(tile_number(tile), base, stride)
#define _tile_zero(tile) memset(tile_number(tile)->at, 0, 16 * sizeof(Register))
#define _tile_dpbf16ps(c, a, b) dot_tiles(tile_number(c), tile_number(a), tile_number(b))
