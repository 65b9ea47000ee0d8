#if defined(__x86_64__)
#include <immintrin.h>

#define ISA isa_avx2
#define ISA_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE 3
#define PANEL_ROWS 48
#define SPAN 1024
#include "vector.h"

static _Alignas(64) uint8_t mxfp4_bytes[256][2][16];

static void init(void) { fill_mxfp4_bytes(mxfp4_bytes); }

INLINE __m128i load128(const uint8_t *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE __m256i load_twice(const uint8_t *p) { return _mm256_broadcastsi128_si256(load128(p)); }

INLINE vf madd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f4 fold(vf x) { return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1); }
INLINE vu widen16(const uint8_t *p) { return (vu)_mm256_cvtepu16_epi32(load128(p)); }
INLINE vs widen_bytes(const uint8_t *p) { return (vs)_mm256_cvtepu8_epi16(load128(p)); }
INLINE vu repeat16(const uint8_t *p) { return (vu)load_twice(p); }
INLINE vf load_f16(const uint8_t *p) { return _mm256_cvtph_ps(load128(p)); }

INLINE void load_fp8(const uint8_t *p, vf out[2]) {
    vus codes = (vus)_mm256_cvtepi8_epi16(load128(p)), halves = FP8_TO_F16(codes);
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
}

/* Looks up both bytes of each bfloat16. The lower 128-bit half takes the low nibbles, and the upper
 * half the high ones, because moving data between the halves is slow on early Zen. */
INLINE void decode_mxfp4(const uint8_t *codes, uint8_t scale, vf out[BLOCK_VECTORS]) {
    __m128i bytes = load128(codes);
    __m256i index = _mm256_set_m128i(_mm_srli_epi16(bytes, 4), bytes) & _mm256_set1_epi8(15);
    __m256i low = _mm256_shuffle_epi8(load_twice(mxfp4_bytes[scale][0]), index);
    __m256i high = _mm256_shuffle_epi8(load_twice(mxfp4_bytes[scale][1]), index);
    vu first = (vu)_mm256_unpacklo_epi8(low, high), second = (vu)_mm256_unpackhi_epi8(low, high);
    out[0] = (vf)(first << 16);
    out[1] = (vf)(first & 0xffff0000);
    out[2] = (vf)(second << 16);
    out[3] = (vf)(second & 0xffff0000);
}

INLINE int mxfp4_column(int place) {
    int vector = place / 8, lane = place % 8;
    return 2 * (vector / 2 * 8 + lane % 4 * 2 + vector % 2) + lane / 4;
}

#include "../ops/all.h"
#endif
