/* A pool of threads that share out the items of one job at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SCRATCH_FLOATS (256 * 1024)

typedef struct Pool Pool;

/* Runs one item of a job. `scratch` belongs to the running thread, and is cache-line aligned. */
typedef void (*Task)(const void *job, size_t item, float *scratch);

/* The caller counts as one of `threads`. NULL if memory or threads ran out. */
Pool *pool_new(int threads);
void pool_free(Pool *pool);
size_t pool_threads(const Pool *pool);

/* Returns when every item is done. One caller at a time. */
void pool_run(Pool *pool, Task task, const void *job, size_t items);

/* Runs an item that has jobs of its own. `solo` is a pool of just the running thread. */
typedef bool (*SoloTask)(const void *job, size_t item, Pool *solo);

/* Like `pool_run`. False if any item gave false, or memory ran out. */
bool pool_run_solo(Pool *pool, SoloTask task, const void *job, size_t items);

/* The weights that a job reads. */
typedef struct {
    uintptr_t at; /* 0 unless it is one matrix, of which each item reads the next `item_bytes` */
    size_t bytes, item_bytes;
    size_t threads; /* all, or one fewer to leave the caller out */
} Reading;

/* Like `pool_run`. Idle threads then prefetch the matrix that followed this one the last time. */
void pool_run_reading(Pool *pool, Task task, const void *job, size_t items, Reading reading);

/* Aligned memory that all threads share, valid until the next call. NULL if memory ran out. */
float *pool_workspace(Pool *pool, size_t floats);
