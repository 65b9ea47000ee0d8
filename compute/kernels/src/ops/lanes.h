/* Products in a GPU's order of addition, so that the CPU can take over some of a card's work.
 *
 * backends/mlx/kernels/src/product.h states that order. Each of a GPU's 32 lanes adds up a *run* of
 * 16 consecutive weights at a time. Here a vector's lanes stand for LANES of those, so a *stride*
 * of LANES runs is transposed as it is decoded: each vector then has one weight of every run. */
#pragma once

#include "decode.h"

#define RUN_WEIGHTS 16
#define GPU_LANES 32
#define STRIDE (LANES * RUN_WEIGHTS)
#define LANE_TOKENS 4
#define LANE_ROWS 4
#define LANE_AHEAD 2048 /* bytes */
#define LANE_ITEM_BYTES (256 * 1024)

#if LANES == 4
#define EVEN_GROUPS 0, 1, 2, 3
#define ODD_GROUPS 4, 5, 6, 7
#elif LANES == 8
#define EVEN_GROUPS 0, 1, 2, 3, 8, 9, 10, 11
#define ODD_GROUPS 4, 5, 6, 7, 12, 13, 14, 15
#else
#define EVEN_GROUPS 0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27
#define ODD_GROUPS 4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 28, 29, 30, 31
#endif

#define FOR_LANE_KIND(kind, call)                                                                  \
    switch (kind) {                                                                                \
        KIND_CASE(BF16, call) KIND_CASE(PACKED, call) KIND_CASE(MXFP4, call)                       \
        KIND_CASE(AFFINE4, call) KIND_CASE(AFFINE8, call) KIND_CASE(FP8, call)                     \
        default: break;                                                                            \
    }

/* With one rounding, which the portable `madd` does not promise. */
INLINE vf fused(vf a, vf b, vf c) {
    if (LANES > 4) return madd(a, b, c);
    UNROLL for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

/* The run of its stride that each lane gets from `load_runs`. */
INLINE vu lane_runs(Kind kind) {
    const vu group = lane_numbers() / 4, place = lane_numbers() % 4;
    if (weight_bits(kind) == 4) return place / 2 * (LANES / 2) + 2 * group + place % 2;
    return place * (LANES / 4) + group;
}

/* Transposes each group of four lanes across four vectors. */
INLINE void transpose4(const vu in[4], vu out[4]) {
    vu a = SHUFFLE4(in[0], in[1], 0, 4, 1, 5), b = SHUFFLE4(in[0], in[1], 2, 6, 3, 7);
    vu c = SHUFFLE4(in[2], in[3], 0, 4, 1, 5), d = SHUFFLE4(in[2], in[3], 2, 6, 3, 7);
    out[0] = SHUFFLE4(a, c, 0, 1, 4, 5), out[1] = SHUFFLE4(a, c, 2, 3, 6, 7);
    out[2] = SHUFFLE4(b, d, 0, 1, 4, 5), out[3] = SHUFFLE4(b, d, 2, 3, 6, 7);
}

/* words[i] gets 32-bit word i of each run of the stride at `p`. Packed runs become bfloat16. */
INLINE void load_runs(Kind kind, Row *row, size_t block, const uint8_t *p, vu words[8]) {
    const int count = kind == PACKED ? 8 : weight_bits(kind) / 2;
    vu in[8];
    if (kind == PACKED) {
        UNROLL for (int i = 0; i < STRIDE / BLOCK; i++)
            unpack_block(&row->unpacker, block + i, p + i * PACKED_BLOCK_BYTES,
                         in + i * PAIR_VECTORS);
    } else {
        UNROLL for (int i = 0; i < count; i++) in[i] = (vu)load(p + 4 * LANES * i);
    }
    if (count == 2) {
        words[0] = SHUFFLE4(in[0], in[1], 0, 2, 4, 6), words[1] = SHUFFLE4(in[0], in[1], 1, 3, 5, 7);
    } else if (count == 4) {
        transpose4(in, words);
    } else {
        vu early[4], late[4];
        UNROLL for (int i = 0; i < 4; i++) {
            early[i] = SHUFFLE(in[2 * i], in[2 * i + 1], EVEN_GROUPS);
            late[i] = SHUFFLE(in[2 * i], in[2 * i + 1], ODD_GROUPS);
        }
        transpose4(early, words);
        transpose4(late, words + 4);
    }
}

/* The codes in the lowest four bits, over 2^14 as on a GPU. */
INLINE vf mxfp4_lanes(vu codes) {
    static const float values[16] = {
        0.0f,  0x1p-15f,  0x1p-14f,  0x3p-15f,  0x1p-13f,  0x3p-14f,  0x1p-12f,  0x3p-13f,
        -0.0f, -0x1p-15f, -0x1p-14f, -0x3p-15f, -0x1p-13f, -0x3p-14f, -0x1p-12f, -0x3p-13f,
    };
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)codes, load(values));
#elif LANES == 8
    /* The table has eight places. Shifting the code onto the sign also cancels what is added here. */
    const vu marked = (vu)load(values) ^ lane_numbers() << 28;
    return (vf)((vu)_mm256_permutevar8x32_ps((vf)marked, (__m256i)codes) ^ codes << 28);
#else
    return (vf){values[codes[0] & 15], values[codes[1] & 15], values[codes[2] & 15],
                values[codes[3] & 15]};
#endif
}

/* The E4M3 codes in the highest byte, over 2^8. No float is ever subnormal, which would be slow. */
INLINE vf fp8_lanes(vu codes) {
    vf normal = (vf)((codes >> 4 & 0x07f00000) | 0x38000000), small = normal + normal - 0x1p-14f;
    return (vf)((vu)choose(small < normal, small, normal) | (codes & 0x80000000));
}

/* Weight i of each run. */
INLINE vf run_weights(Kind kind, const vu words[8], int i, vf scale, vf bias) {
    const int bits = kind == PACKED ? 16 : weight_bits(kind), shift = i * bits % 32;
    const vu word = words[i * bits / 32];
    if (bits == 16) return (vf)(shift ? word & 0xffff0000 : word << 16);
    if (kind == MXFP4) return mxfp4_lanes(word >> shift);
    if (kind == FP8) return fp8_lanes(word << (24 - shift));
    return fused(__builtin_convertvector((vi)(word >> shift & ((1u << bits) - 1)), vf), scale, bias);
}

/* Each run's scale, times 2^14, from a stride's exponents. */
INLINE vf mxfp4_scales(const uint8_t *exponents) {
    uint32_t words[2] = {0};
    memcpy(words, exponents, STRIDE / BLOCK);
    const vu block = lane_runs(MXFP4) / 2;
    vu bytes = (vu)choose(block < 4, (vf)(words[0] + (vu){0}), (vf)(words[1] + (vu){0}));
    vu bits = (bytes >> block % 4 * 8 & 255) << 23;
    return (vf)(bits | ((vu)(bits == 0) & 1u << 22)) * 0x1p14f;
}

/* Each run's value, among those that a row has for its groups of columns. */
INLINE vf group_values(Kind kind, const Form *form, const float *values, size_t column) {
    const size_t first = column >> form->group_shift;
    const size_t last = (least(column + STRIDE, form->cols) - 1) >> form->group_shift;
    const vi groups = (vi)(lane_runs(kind) * RUN_WEIGHTS >> form->group_shift);
    vf found = splat(values[first]);
    for (int32_t n = 1; first + n <= last; n++)
        found = choose(groups >= n, splat(values[first + n]), found);
    return found;
}

/* A stride of one row, ready for `run_weights`. */
typedef struct {
    vu words[8];
    vf scale, bias;
} Stride;

/* A row may end within its `last` stride. Then x is zero from there on. */
INLINE void open_stride(Kind kind, bool last, const Form *form, Row *row, size_t column,
                        Stride *out) {
    const size_t block = column / BLOCK, bytes = STRIDE / BLOCK * block_bytes(kind);
    const uint8_t *codes = row->codes + block * block_bytes(kind), *exponents = row->exponents;
    if (kind == MXFP4) exponents += block;
    prefetch((uintptr_t)codes + LANE_AHEAD, bytes);
    uint8_t padded[2 * STRIDE], padded_exponents[STRIDE / BLOCK];
    if (last) {
        const size_t blocks = form->cols / BLOCK - block;
        codes = memcpy(memset(padded, 0, bytes), codes, blocks * block_bytes(kind));
        if (kind == MXFP4)
            exponents = memcpy(memset(padded_exponents, 0, STRIDE / BLOCK), exponents, blocks);
    }
    load_runs(kind, row, block, codes, out->words);
    out->scale = out->bias = splat(0);
    if (kind == MXFP4) out->scale = mxfp4_scales(exponents);
    if (kind >= AFFINE2 && kind <= FP8) out->scale = group_values(kind, form, row->scales, column);
    if (kind >= AFFINE2 && kind < FP8) out->bias = group_values(kind, form, row->biases, column);
}

/* Adds a stride of m rows to sums[row][token], for n tokens. */
INLINE void add_stride(Kind kind, int m, int n, bool last, const Form *form, Row rows[LANE_ROWS],
                       size_t column, const float *x[LANE_TOKENS], vf sums[LANE_ROWS][LANE_TOKENS]) {
    const bool is_scaled = kind == MXFP4 || kind == FP8;
    Stride strides[LANE_ROWS];
    vf total[LANE_ROWS][LANE_TOKENS];
    UNROLL for (int r = 0; r < m; r++) {
        open_stride(kind, last, form, rows + r, column, strides + r);
        UNROLL for (int t = 0; t < n; t++) total[r][t] = is_scaled ? splat(0) : sums[r][t];
    }
    UNROLL for (int i = 0; i < RUN_WEIGHTS; i++) {
        UNROLL for (int r = 0; r < m; r++) {
            const vf w = run_weights(kind, strides[r].words, i, strides[r].scale, strides[r].bias);
            UNROLL for (int t = 0; t < n; t++)
                total[r][t] = fused(w, load(x[t] + column + i * LANES), total[r][t]);
        }
    }
    UNROLL for (int i = 0; i < m * n; i++) {
        vf *sum = &sums[i / n][i % n], own = total[i / n][i % n];
        *sum = is_scaled ? fused(own, strides[i / n].scale, *sum) : own;
    }
}

/* The sums of all a GPU's lanes, for each row and token. */
typedef vf LaneSums[GPU_LANES / LANES][LANE_ROWS][LANE_TOKENS];

/* Lanes 16 apart are added first, then 8, 4, 2 and 1. */
INLINE float lane_sum(Kind kind, LaneSums sums, int row, int token) {
    UNROLL for (int half = GPU_LANES / LANES / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) sums[i][row][token] += sums[i + half][row][token];
    }
    float lanes[LANES];
    UNROLL for (int i = 0; i < LANES; i++) lanes[lane_runs(kind)[i]] = sums[0][row][token][i];
    UNROLL for (int half = LANES / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

typedef struct {
    const LaneProducts *op;
    const float *x;                    /* transposed */
    size_t x_stride, item_rows, items; /* the last for each job */
} LaneWork;

/* The rows from `first` to `end` of a job's matrix, for `tokens` of its tokens from `token`. */
INLINE void lane_rows(Kind kind, int n, const LaneWork *work, const LaneJob *job, size_t first,
                      size_t end, size_t token, size_t tokens, float *scratch) {
    const Form form = work->op->form;
    /* Rows at a time, which hide the latency of each other's sums. As in products.h, they come
     * from separate parts of the item. */
    const int m = n == 1 ? LANE_ROWS : 2;
    const size_t apart = ceil_div(end - first, m), blocks = form.cols / BLOCK;
    float *out = work->op->out + (job->out_row + token) * form.rows;
    const float *x[LANE_TOKENS];
    UNROLL for (int t = 0; t < n; t++)
        x[t] = work->x + (job->x_row + token + least(t, tokens - 1)) * work->x_stride;
    for (size_t row = first; row < first + apart; row++) {
        Row rows[LANE_ROWS];
        LaneSums sums;
        UNROLL for (int r = 0; r < m; r++) {
            rows[r] = open_row(kind, &form, job->planes, least(row + r * apart, end - 1), 0, blocks,
                               scratch + r * least(2 * blocks + LANES, SCALE_FLOATS));
            UNROLL for (int i = 0; i < GPU_LANES / LANES * n; i++) sums[i / n][r][i % n] = splat(0);
        }
        size_t column = 0;
#define OWN_SUMS sums[column / STRIDE % (GPU_LANES / LANES)]
        for (; column + STRIDE <= form.cols; column += STRIDE)
            add_stride(kind, m, n, false, &form, rows, column, x, OWN_SUMS);
        if (column < form.cols) add_stride(kind, m, n, true, &form, rows, column, x, OWN_SUMS);
#undef OWN_SUMS
        for (size_t t = 0; t < least(n, tokens); t++)
            for (int r = 0; r < m; r++)
                out[t * form.rows + least(row + r * apart, end - 1)] = lane_sum(kind, sums, r, t);
    }
}

/* An item's weights stay in the cache from one group of tokens to the next. */
FUNCTION void lane_item(const void *shared, size_t item, float *scratch) {
    const LaneWork *work = shared;
    const LaneProducts *op = work->op;
    const LaneJob *job = op->jobs + item / work->items;
    size_t first = item % work->items * work->item_rows;
    size_t end = least(first + work->item_rows, op->form.rows);
    for (size_t t = 0; t < op->tokens; t += LANE_TOKENS) {
        size_t left = op->tokens - t;
        if (left == 1)
            FOR_LANE_KIND(op->form.kind, lane_rows(KIND, 1, work, job, first, end, t, 1, scratch))
        else
            FOR_LANE_KIND(op->form.kind,
                          lane_rows(KIND, LANE_TOKENS, work, job, first, end, t, left, scratch))
    }
    if (!job->bias) return;
    widen_row(op->bias_kind, job->bias + first * weight_bits(op->bias_kind) / 8, end - first, scratch);
    for (size_t t = 0; t < op->tokens; t++)
        for (size_t r = first; r < end; r++)
            op->out[(job->out_row + t) * op->form.rows + r] += scratch[r - first];
}

/* Transposes one row of x like the weights, and pads it with zeros to whole strides. */
FUNCTION void transpose_input(const Form *form, const float *x, float *out) {
    const vu runs = weight_bits(form->kind) == 4 ? lane_runs(MXFP4) : lane_runs(BF16);
    for (size_t column = 0; column < form->cols; column += STRIDE)
        for (int lane = 0; lane < LANES; lane++) {
            const size_t first = column + runs[lane] * RUN_WEIGHTS;
            UNROLL for (int i = 0; i < RUN_WEIGHTS; i++)
                out[column + i * LANES + lane] = first < form->cols ? x[first + i] : 0;
        }
}

static void lane_products(Pool *pool, const LaneProducts *op) {
    size_t item_rows = round_up(ceil_div(LANE_ITEM_BYTES, op->form.row_bytes[0]), LANE_ROWS);
    LaneWork work = {op, op->workspace, lane_row_floats(&op->form), item_rows,
                     ceil_div(op->form.rows, item_rows)};
    for (const LaneJob *job = op->jobs; job < op->jobs + op->count; job++)
        for (size_t row = job->x_row; row < job->x_row + op->tokens; row++)
            if (job == op->jobs || job[-1].x_row != job->x_row)
                transpose_input(&op->form, op->x + row * op->form.cols,
                                op->workspace + row * work.x_stride);
    pool_run(pool, lane_item, &work, op->count * work.items);
}
