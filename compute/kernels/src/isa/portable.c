/* For any CPU: the compiler maps these vectors onto whatever its baseline has. */
#define ISA isa_portable
#define ISA_NAME "portable"
#define TARGET
#define LANES 4
#define TILE 2
#define PANEL_ROWS 32
#define SPAN 1024
#include "vector.h"

static _Alignas(64) float mxfp4_floats[256][16];

static void init(void) { fill_mxfp4_floats(mxfp4_floats); }

INLINE vf madd(vf a, vf b, vf c) { return a * b + c; }
INLINE f4 fold(vf x) { return x; }

INLINE vu widen16(const uint8_t *p) {
    uint16_t words[4];
    memcpy(words, p, sizeof words);
    return (vu){words[0], words[1], words[2], words[3]};
}

INLINE vs widen_bytes(const uint8_t *p) {
    uint8_t __attribute__((vector_size(8))) bytes;
    memcpy(&bytes, p, sizeof bytes);
    return __builtin_convertvector(bytes, vs);
}

INLINE vu repeat16(const uint8_t *p) { return (vu)load(p); }

INLINE vf load_f16(const uint8_t *p) {
    vu half = widen16(p), size = half & 0x7fff;
    vf subnormal = __builtin_convertvector((vi)size, vf) * 0x1p-24f;
    vu normal = ((size << 13) + ((127 - 15) << 23)) | ((vu)(size >= 0x7c00) & 0x7f800000);
    return (vf)((vu)choose(size < 0x400, subnormal, (vf)normal) | (half ^ size) << 16);
}

INLINE void load_fp8(const uint8_t *p, vf out[2]) {
    vus codes = (vus)((vs)((vus)widen_bytes(p) << 8) >> 8), halves = FP8_TO_F16(codes);
    UNROLL for (int i = 0; i < 2; i++) out[i] = load_f16((const uint8_t *)&halves + 2 * LANES * i);
}

INLINE void decode_mxfp4(const uint8_t *codes, uint8_t scale, vf out[BLOCK_VECTORS]) {
    const float *table = mxfp4_floats[scale];
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
        uint8_t a = codes[2 * i], b = codes[2 * i + 1];
        out[i] = (vf){table[a & 15], table[a >> 4], table[b & 15], table[b >> 4]};
    }
}

INLINE int mxfp4_column(int place) { return place; }

#include "../ops/all.h"
