/* Products on Intel's matrix unit, which multiplies tiles of 16 by 16 pairs.
 *
 * A tile of weights is one block of 16 rows, as they are decoded. A tile of activations is that
 * block of 16 tokens, transposed. So only activations and results are ever transposed.
 *
 * As in ops/products.h, few tokens are multiplied as the weights stream past, and more by panels.
 * In both, each result adds its blocks from left to right; between panels it is stored and loaded
 * without loss. Even one token needs tiles, since no vector instruction is promised to add as they
 * do. */
#include "../kernels.h"
#ifdef BUILDS_X86_BFLOAT16
#define TARGET __attribute__((target(AVX512 ",avx512vbmi,avx512bf16,amx-tile,amx-bf16")))
#include "avx512bf16.h"

#include "amx/panels.h"
#include "amx/stream.h"

/* Tiles are configured for each item, and released after it. That takes far less time than an
 * item, and leaves the thread's tiles to other libraries. */
FUNCTION void multiply_tiles(Item item, Item following, float *scratch) {
    size_t apart = is_streamed(item.product) ? (item.end - item.first) / SIDE : 0;
    if (apart) stream(item.product, item.first, apart, (Stream *)scratch);
    item.first += apart * SIDE;
    if (item.first < item.end) multiply_panels(item, following, scratch);
    _tile_release();
}

static size_t item_rows(const Product *p, size_t divisor) {
    if (!is_streamed(p)) return round_up(ceil_div(ITEM_ROWS, divisor), HEIGHT);
    /* An odd number of rows in each run spreads the runs over the cache's sets. */
    return SIDE * ((ceil_div(streamed_rows(p->form), SIDE * divisor) - 1) | 1);
}

static const Multiplier by_tiles = {
    decodes_kind, SIDE, arranged_stride, arrange_tiles, item_rows, multiply_tiles,
};

const Bfloat16 bfloat16_amx = {"amx", init_pairs, &by_tiles};
#endif
