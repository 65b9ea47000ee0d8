/* The kernels' interface, free of Python. Callers check sizes; the kernels trust them.
 *
 * Arrays are dense row-major float32 unless they come with strides, which count floats. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

/* The float kinds also name the type of the scales of an affine or FP8 matrix. PACKED is bfloat16
 * in 12 bits: ops/packed.h has its layout. */
typedef enum {
    BF16, F16, F32, MXFP4, AFFINE2, AFFINE3, AFFINE4, AFFINE5, AFFINE6, AFFINE8, FP8, PACKED,
    /* No Form has these as its `kind`: `make_form` describes them by the kinds above. */
    INT4,  /* AFFINE4 without the plane of biases: each is -8 times its scale */
    MXFP8, /* FP8 with a row of scales for each row */
    E8M0,  /* scales of FP8 that are one byte: 2 to the power of the byte less 127 */
} Kind;

static inline __attribute__((always_inline)) int weight_bits(Kind kind) {
    if (kind >= AFFINE2 && kind <= AFFINE6) return 2 + (int)(kind - AFFINE2);
    return kind == F32 ? 32 : kind <= F16 ? 16 : kind == PACKED ? 12 : kind == MXFP4 ? 4 : 8;
}

/* These limits let each thread's scratch memory have a fixed size. */
#define MAX_COLS (1 << 20)
#define MAX_HEAD_WIDTH 16384
#define MAX_MIXED 1024

/* A matrix's shape and encoding. A plane is one of its arrays: codes, scales or biases, or for
 * PACKED codes, headers and escapes. */
typedef struct {
    size_t rows, cols;
    Kind kind, scale_kind;
    int group_shift; /* log2 of the columns that share a scale */
    int row_shift;   /* log2 of the rows that do */
    int planes;
    size_t row_bytes[3];
} Form;

typedef struct {
    const uint8_t *at[3];
    size_t first_row; /* FP8: the index of the row at at[0]; at[1] has that row's block's scales */
    size_t escapes;   /* PACKED: the length of the list at at[2] */
} Planes;

typedef struct {
    Planes planes;
    size_t first_row, rows;
} Tile;

/* One way to multiply by a matrix; ops/batch.h defines it. */
typedef struct Multiplier Multiplier;

/* Whether a product's input is rounded to bfloat16. Sums are float32 either way. */
typedef struct {
    bool rounded;
    const Multiplier *bfloat16; /* NULL, or the CPU's own instructions for a rounded input */
} Precision;

/* Writes the columns of out [tokens, form.rows] that the tiles cover. */
typedef struct {
    const float *x;
    size_t tokens;
    Form form;
    const Tile *tiles;
    size_t count;
    float *out;
    Precision precision;
} Linear;

/* Decodes `count` chosen rows into out [count, form.cols]. */
typedef struct {
    Form form;
    Planes planes;
    const intptr_t *rows;
    size_t count;
    float *out;
} Lookup;

/* Packs tiles of bfloat16 into the planes of a PACKED matrix, whose list of escapes has `used`
 * entries so far and room for `capacity`. */
typedef struct {
    Form form;
    const Tile *tiles;
    size_t count, used, capacity;
    uint8_t *codes, *headers, *escapes;
} Pack;

/* Each head has form.rows / heads rows of the matrix, and uses `count` of them from `first`. */
typedef struct {
    const float *x;
    size_t tokens, heads, first, count;
    bool transpose;
    Form form;
    Planes planes;
    float *out;
} HeadLinear;

/* Each job multiplies `tokens` rows of x, from `x_row`, by a matrix of its own, and writes as many
 * rows of out, from `out_row`. The order of addition is a GPU's: see ops/lanes.h. */
typedef struct {
    Planes planes;
    size_t x_row, out_row;
    const uint8_t *bias; /* NULL, or a value of `bias_kind` for each row, added last */
} LaneJob;

typedef struct {
    const float *x;
    size_t tokens;
    Form form; /* one for which `has_lane_products` */
    const LaneJob *jobs;
    size_t count;
    float *workspace; /* `lane_row_floats` for each row of x */
    float *out;
    Kind bias_kind;
} LaneProducts;

static inline bool has_lane_products(const Form *form) {
    const int kinds = 1 << BF16 | 1 << PACKED | 1 << MXFP4 | 1 << AFFINE4 | 1 << AFFINE8 | 1 << FP8;
    return kinds >> form->kind & 1 && form->cols % 32 == 0;
}

static inline size_t lane_row_floats(const Form *form) {
    return (form->cols + 255) / 256 * 256 + 16;
}

/* A function of a gate g and an up value u:
 *
 *   SWIGLU    g·σ(g) · u
 *   SITU      a·tanh(g/a) · σ(g) · b·tanh(u/b)
 *   CLAMPED   g·σ(b·g) · (u + c), after g is capped at a and u is clipped to ±a
 *   SIGMOID   σ(g) · u
 *   SUM       a·g + u */
typedef struct {
    enum { SWIGLU, SITU, CLAMPED, SIGMOID, SUM } kind;
    float a, b, c;
} Activation;

typedef struct {
    Planes gate, up, down;
    const intptr_t *picks;
    size_t count;
} Expert;

/* A pick is one of a row's top_k expert choices. Pick p reads row p / top_k of x, and writes row p
 * of out. */
typedef struct {
    const float *x;
    size_t top_k;
    Form gate, up, down;
    Activation activation;
    const Expert *experts;
    size_t count;
    float *out;
    Precision precision;
} Experts;

typedef struct {
    const float *outputs, *weights;
    size_t rows, top_k, width;
    float *out;
    bool rounded; /* the outputs are read as bfloat16 */
} Combine;

typedef struct {
    const float *x, *weight, *gate; /* gate may be NULL */
    size_t rows, width;
    float eps;
    float *out;
} Norm;

typedef struct {
    const float *gate, *up;
    size_t size;
    Activation activation;
    float *out;
} Glu;

typedef struct {
    const float *const *values;
    const float *weight;
    size_t count, rows, width;
    float eps;
    float *out;
} Mix;

typedef struct {
    const float *at;
    size_t row_stride, head_stride, width;
} Heads;

/* Pair i is channels i and i + width/2, or if `interleaved` 2i and 2i + 1. */
typedef struct {
    Heads x;
    size_t rows, heads, position;
    const double *frequencies; /* of each pair, in radians per position */
    bool interleaved;
    float *out;
} Rotate;

typedef struct {
    const float *y, *history, *taps;
    size_t rows, width, window;
    float *new_history, *out;
} Conv;

typedef struct {
    const float *q;
    Heads k, v;
    size_t rows, positions, heads, groups;
    float scale;
    size_t window;      /* the positions that a row sees, its own included; 0 for all */
    const float *sinks; /* NULL, or one more score for each head, which has no value */
    float *out;
} Attention;

/* q and k have `groups` heads. With `head_decay`, f and bias have one value for each head. */
typedef struct {
    const float *q, *k, *v, *f, *beta, *rate, *bias;
    size_t rows, heads, groups, width;
    bool head_decay;
    float lower_bound;
    float *state, *out;
} Delta;

/* compute/layers/routing.py explains the fields. */
typedef struct {
    enum { SOFTMAX_SHARES, SIGMOID_SHARES, ROOT_SOFTPLUS_SHARES } shares;
    size_t top_k;
    bool normalize;
    float scale;
    size_t groups, top_groups;
} Routing;

/* Without `chosen`, it gives every row's scores. With it, `scores` is room for one row's. */
typedef struct {
    Routing rule;
    const float *logits, *bias; /* bias may be NULL */
    size_t rows, experts;
    bool listed; /* `chosen` is given, and only weighed */
    intptr_t *chosen;
    float *scores, *weights;
    float *room;           /* two floats for each group */
    intptr_t *kept_groups; /* room for `top_groups` */
} Route;

/* The kernels of one instruction set. Those that return bool give false if memory ran out. */
typedef struct {
    const char *name;
    void (*init)(void); /* must run once, before any kernel */
    bool (*linear)(Pool *, const Linear *);
    void (*lookup)(Pool *, const Lookup *);
    /* Returns the new number of escapes. Above the capacity, the packed rows are invalid. */
    size_t (*pack)(Pool *, const Pack *);
    bool (*head_linear)(Pool *, const HeadLinear *);
    void (*lane_products)(Pool *, const LaneProducts *);
    bool (*experts)(Pool *, const Experts *);
    void (*combine)(Pool *, const Combine *);
    void (*norm)(Pool *, const Norm *);
    void (*glu)(Pool *, const Glu *);
    void (*mix)(Pool *, const Mix *);
    void (*rotate)(Pool *, const Rotate *);
    void (*conv)(Pool *, const Conv *);
    void (*attention)(Pool *, const Attention *);
    void (*delta)(Pool *, const Delta *);
    void (*route)(const Route *);
    /* Reads every byte. The result is the sum of the 32-bit words, the last padded with zeros. */
    uint32_t (*scan)(Pool *, const uint8_t *, size_t);
} Isa;

extern const Isa isa_avx512, isa_avx2, isa_neon, isa_portable;

/* The instruction sets that this CPU runs, best first, ready to use and ended by NULL. */
const Isa *const *supported_isas(void);

/* Products in a CPU's bfloat16 instructions. */
typedef struct {
    const char *name;
    void (*init)(void); /* must run once, before any product */
    const Multiplier *multiplier;
} Bfloat16;

/* Each is built only on Linux, and by a compiler that knows its instructions. */
#if defined(__linux__) && defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define BUILDS_X86_BFLOAT16
#elif defined(__linux__) && defined(__aarch64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define BUILDS_ARM_BFLOAT16
#endif
extern const Bfloat16 bfloat16_amx, bfloat16_avx512bf16, bfloat16_bfdot;

/* The instructions that multiply faster on this CPU than float32's do, ready to use, or NULL. */
const Bfloat16 *fast_bfloat16(void);

/* False if the kernels cannot read such a matrix. Kinds without scales ignore `scale_kind` and
 * `group`. */
bool make_form(Form *form, size_t rows, size_t cols, int kind, int scale_kind, size_t group);

/* The bytes of one plane that `rows` rows from `first_row` use. */
size_t plane_bytes(const Form *form, int plane, size_t first_row, size_t rows);
