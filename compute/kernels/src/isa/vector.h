/* Vector types, and the helpers that compiler vector extensions can express for any CPU.
 *
 * Each file in this folder defines the macros below, includes this header, defines the functions
 * declared at this header's end, and then includes ops/all.h, which is written in terms of them.
 *
 *   ISA, ISA_NAME   the table of kernels to define, and its name
 *   TARGET          the function attribute that enables the instructions
 *   LANES           floats in a vector
 *   TILE            rows of activations that fit in registers beside four rows of weights
 *   PANEL_ROWS      rows in a panel of decoded weights, which should fit in the L2 cache
 *   SPAN            floats in a row of a panel; TILE such rows should fit in the L1 cache
 *
 * ops/products.h explains panels and spans.
 *
 * A file for bfloat16 instructions defines PAIRS as well, and supplies only products. There each
 * lane of a product's operands holds a pair of bfloat16, although its type is still float.
 */
#pragma once

#include <math.h>
#include <string.h>

#include "../kernels.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernels read little-endian weights in place"
#endif

#define INLINE static inline __attribute__((always_inline)) TARGET
#define FUNCTION static __attribute__((noinline, unused)) TARGET
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLL _Pragma("GCC unroll 32")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif

/* The same shuffle in every group of four lanes. Indices 0 to 3 are a's, and 4 to 7 are b's. */
#define LANE(first, i) (first + i % 4 + i / 4 * LANES)
#define GROUP(first, i, j, k, l) LANE(first, i), LANE(first, j), LANE(first, k), LANE(first, l)
#if LANES == 4
#define GROUPS(...) GROUP(0, __VA_ARGS__)
#elif LANES == 8
#define GROUPS(...) GROUP(0, __VA_ARGS__), GROUP(4, __VA_ARGS__)
#else
#define GROUPS(...)                                                                                \
    GROUP(0, __VA_ARGS__), GROUP(4, __VA_ARGS__), GROUP(8, __VA_ARGS__), GROUP(12, __VA_ARGS__)
#endif
#define SHUFFLE4(a, b, ...) SHUFFLE(a, b, GROUPS(__VA_ARGS__))

/* Weights are decoded a block of columns at a time. */
#define BLOCK 32
#define BLOCK_VECTORS (BLOCK / LANES)
#define PAIR_VECTORS (BLOCK_VECTORS / 2) /* a block of bfloat16, with two weights in each lane */
#ifdef PAIRS
#define OPERAND_VECTORS PAIR_VECTORS /* a block of weights or activations, as products take it */
#else
#define OPERAND_VECTORS BLOCK_VECTORS
#endif
#define OPERAND_FLOATS (OPERAND_VECTORS * LANES)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint16_t vus __attribute__((vector_size(4 * LANES)));
typedef float f4 __attribute__((vector_size(16)));
typedef float vf_unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float f4_unaligned __attribute__((vector_size(16), aligned(1), may_alias));

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf load(const void *p) { return *(const vf_unaligned *)p; }
INLINE void store(float *p, vf x) { *(vf_unaligned *)p = x; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

INLINE vu lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vu)load(numbers);
}

/* As load and store, where only `left` floats remain. Missing lanes read as zero. */
INLINE vf load_part(const float *p, size_t left) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
    float lanes[LANES] = {0};
    for (size_t i = 0; i < LANES; i++)
        if (i < left) lanes[i] = p[i];
    return load(lanes);
}

INLINE void store_part(float *p, size_t left, vf x) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(p, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    for (size_t i = 0; i < LANES; i++)
        if (i < left) p[i] = lanes[i];
}

/* Visits each vector of a row. `left` is what load_part and store_part take. */
#define FOR_VECTORS(i, left, size)                                                                 \
    for (size_t i = 0, end_ = (size), left = end_; i < end_; i += LANES, left -= LANES)

static inline float mxfp4_value(int code, int scale) {
    static const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return ldexpf(code & 8 ? -magnitudes[code & 7] : magnitudes[code], scale - 127);
}

/* Fills table[scale][low or high byte][code] with bfloat16, which is exact for MXFP4 weights. */
static inline void fill_mxfp4_bytes(uint8_t table[256][2][16]) {
    for (int scale = 0; scale < 256; scale++)
        for (int code = 0; code < 16; code++) {
            float value = mxfp4_value(code, scale);
            uint8_t bytes[4];
            memcpy(bytes, &value, 4);
            table[scale][0][code] = bytes[2];
            table[scale][1][code] = bytes[3];
        }
}

static inline void fill_mxfp4_floats(float table[256][16]) {
    for (int scale = 0; scale < 256; scale++)
        for (int code = 0; code < 16; code++) table[scale][code] = mxfp4_value(code, scale);
}

/* E4M3 codes, sign-extended to 16 bits, become half-precision floats of 1/256 their value. The
 * shift leaves a copy of the sign in the exponent's top bit. Adding 0x80 carries into that bit for
 * NaN alone, so the XOR sets it for NaN and clears it for every other code. */
#define FP8_TO_F16(codes) ((codes) << 7 ^ ((((codes) << 7) + 0x80) & 0x4000))

/* What each instruction set supplies. */

static void init(void);
INLINE vf madd(vf a, vf b, vf c);        /* a·b + c */
INLINE f4 fold(vf x);                    /* four partial sums of the lanes */
INLINE vu widen16(const uint8_t *p);     /* LANES 16-bit integers */
INLINE vs widen_bytes(const uint8_t *p); /* 2·LANES unsigned bytes */
INLINE vu repeat16(const uint8_t *p);    /* 16 bytes, as many times as fit */
INLINE vf load_f16(const uint8_t *p);    /* LANES half-precision floats */
/* 2·LANES codes of E4M3, in order, as 1/256 of their values. */
INLINE void load_fp8(const uint8_t *p, vf out[2]);
#if LANES == 16
INLINE vu widen8(const uint8_t *p);
#endif
/* One block, in whatever order is fastest: place i of `out` holds column mxfp4_column(i). */
INLINE void decode_mxfp4(const uint8_t *codes, uint8_t scale, vf out[BLOCK_VECTORS]);
INLINE int mxfp4_column(int place);

#ifdef PAIRS
INLINE vf multiply_add(vf a, vf b, vf c); /* in each lane, the pairs' dot product plus c */
INLINE vf narrow(vf first, vf second);    /* 2·LANES values, in order, rounded to nearest even */
/* One block in whatever order is fastest, and the same order for a block of activations. */
INLINE void decode_mxfp4_pairs(const uint8_t *codes, uint8_t scale, vf out[PAIR_VECTORS]);
INLINE void order_as_mxfp4(vf pairs[PAIR_VECTORS]);
#else
INLINE vf multiply_add(vf a, vf b, vf c) { return madd(a, b, c); }
#endif
