/* What does not depend on the instruction set: choosing one, and describing a matrix. */
#include "kernels.h"

#include <pthread.h>

static const Isa *supported[4];

static void detect(void) {
    const Isa **next = supported;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C too, and some compilers cannot ask for it. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl"))
            *next++ = &isa_avx512;
        *next++ = &isa_avx2;
    }
#elif defined(__aarch64__)
    *next++ = &isa_neon;
#endif
    *next = &isa_portable;
    for (next = supported; *next; next++) (*next)->init();
}

const Isa *const *supported_isas(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return supported;
}

bool make_form(Form *form, size_t rows, size_t cols, int kind, int scale_kind, size_t group) {
    /* The limits keep every product of sizes far from overflow. */
    if (rows > 1u << 30 || cols < 1 || cols > MAX_COLS || kind < BF16 || kind > AFFINE8)
        return false;
    *form = (Form){.rows = rows, .cols = cols, .kind = kind};
    if (kind <= F32) {
        form->row_bytes[0] = cols * (kind == F32 ? 4 : 2);
        return true;
    }
    if ((group != 32 && group != 64 && group != 128) || cols % group) return false;
    form->group_shift = __builtin_ctzl(group);
    form->row_bytes[0] = kind == AFFINE8 ? cols : cols / 2;
    if (kind == MXFP4) {
        form->row_bytes[1] = cols / group;
        return group == 32;
    }
    form->scale_kind = scale_kind;
    form->row_bytes[1] = form->row_bytes[2] = cols / group * (scale_kind == F32 ? 4 : 2);
    return scale_kind >= BF16 && scale_kind <= F32;
}
