/* A pool of threads that share out the items of one job at a time. */
#pragma once

#include <stddef.h>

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

/* Aligned memory that all threads share, valid until the next call. NULL if memory ran out. */
float *pool_workspace(Pool *pool, size_t floats);
