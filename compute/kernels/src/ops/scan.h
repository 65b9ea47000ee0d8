/* Reads memory with almost no arithmetic, to measure the bandwidth available to the kernels. */
#pragma once

#include <stdatomic.h>

#include "products.h"

#define SCAN_ITEM_BYTES (1024 * 1024)
#define SCAN_RUNS 4 /* sequential runs read side by side, as one cannot saturate the memory */

typedef struct {
    const uint8_t *bytes;
    size_t size;
    _Atomic uint32_t *total;
} Scanning;

FUNCTION void scan_item(const void *job, size_t item, float *scratch) {
    const Scanning *j = job;
    const uint8_t *p = j->bytes + item * SCAN_ITEM_BYTES;
    size_t size = least(SCAN_ITEM_BYTES, j->size - item * SCAN_ITEM_BYTES);
    size_t run = size / (SCAN_RUNS * 64) * 64;
    vu lanes = {0};
    for (size_t i = 0; i < run; i += 64) {
        UNROLL for (int r = 0; r < SCAN_RUNS; r++) {
            const uint8_t *line = p + r * run + i;
            prefetch((uintptr_t)line + STREAM_AHEAD / SCAN_RUNS, 64);
            UNROLL for (size_t k = 0; k < 64; k += sizeof lanes) lanes += (vu)load(line + k);
        }
    }
    uint32_t total = 0;
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    for (size_t i = SCAN_RUNS * run; i < size; i++) total += (uint32_t)p[i] << i % 4 * 8;
    *j->total += total;
}

static uint32_t scan(Pool *pool, const uint8_t *bytes, size_t size) {
    _Atomic uint32_t total = 0;
    pool_run(pool, scan_item, &(Scanning){bytes, size, &total}, ceil_div(size, SCAN_ITEM_BYTES));
    return total;
}
