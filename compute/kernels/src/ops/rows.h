/* Sharing out work that goes row by row. */
#pragma once

#define ITEM_FLOATS 8192 /* the least work that is worth handing to another thread */
#define ITEMS_EACH 8     /* the most for each thread */

typedef void (*RowTask)(const void *job, size_t row, float *scratch);

typedef struct {
    RowTask task;
    const void *job;
    size_t rows, step;
} RowJob;

static void row_item(const void *job, size_t item, float *scratch) {
    const RowJob *j = job;
    for (size_t row = item * j->step; row < least((item + 1) * j->step, j->rows); row++)
        j->task(j->job, row, scratch);
}

/* With many rows, the items do not depend on the rows' width. So from one step to the next, a row
 * tends to stay in the same core's cache. */
static size_t rows_an_item(const Pool *pool, size_t rows, size_t row_floats) {
    size_t fewest = ceil_div(ITEM_FLOATS, row_floats ? row_floats : 1);
    size_t share = ceil_div(rows, ITEMS_EACH * pool_threads(pool));
    return share > fewest ? share : fewest;
}

static void for_rows(Pool *pool, RowTask task, const void *job, size_t rows, size_t row_floats) {
    RowJob j = {task, job, rows, rows_an_item(pool, rows, row_floats)};
    pool_run(pool, row_item, &j, ceil_div(rows, j.step));
}
