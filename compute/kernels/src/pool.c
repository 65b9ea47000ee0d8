/* Threads claim items one at a time, and a job ends when its items are done, whichever threads did
 * them. So a thread that is asleep or preempted delays only the item that it has claimed. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#define LINE 128 /* the largest cache line in use, Apple's */

/* A waiting thread spins, then yields its core, then sleeps, because the reader and router
 * processes need these cores too. */
#define SPIN_NS 20000
#define YIELD_NS 500000

/* Threads wait here for a condition that another thread makes true. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    atomic_int sleepers;
} Condition;

typedef struct {
    Pool *pool;
    pthread_t thread;
    float *scratch;
} Worker;

struct Pool {
    /* A thread reads these only after claiming an item, so the job cannot end or be replaced. */
    Task task;
    const void *job;
    size_t items;

    _Alignas(LINE) atomic_size_t unclaimed;
    atomic_bool stopping;
    _Alignas(LINE) atomic_size_t unfinished;
    _Alignas(LINE) Condition work, done;

    float *workspace;
    size_t workspace_floats;
    int threads;
    Worker workers[]; /* the first is the caller */
};

static void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, LINE, bytes) ? NULL : memory;
}

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void condition_wait(Condition *condition, bool (*ready)(Pool *), Pool *pool) {
    if (ready(pool)) return;
    for (long long start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < 32; i++) {
            if (ready(pool)) return;
            relax();
        }
        if (waited > SPIN_NS) sched_yield();
    }
    /* All atomics are sequentially consistent, so no wake-up is lost: either condition_wake sees
     * this sleeper, or this thread sees `ready` return true. */
    pthread_mutex_lock(&condition->mutex);
    condition->sleepers++;
    while (!ready(pool)) pthread_cond_wait(&condition->changed, &condition->mutex);
    condition->sleepers--;
    pthread_mutex_unlock(&condition->mutex);
}

static void condition_wake(Condition *condition) {
    if (!condition->sleepers) return;
    pthread_mutex_lock(&condition->mutex);
    pthread_mutex_unlock(&condition->mutex);
    pthread_cond_broadcast(&condition->changed);
}

static bool has_work(Pool *pool) { return pool->unclaimed || pool->stopping; }
static bool is_done(Pool *pool) { return !pool->unfinished; }

static void take_items(Pool *pool, float *scratch) {
    size_t left = pool->unclaimed;
    while (left) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        pool->task(pool->job, pool->items - left, scratch);
        if (--pool->unfinished == 0) condition_wake(&pool->done);
        left = pool->unclaimed;
    }
}

static void *work(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    while (!pool->stopping) {
        take_items(pool, worker->scratch);
        condition_wait(&pool->work, has_work, pool);
    }
    return NULL;
}

static bool add_worker(Pool *pool) {
    Worker *worker = &pool->workers[pool->threads];
    *worker = (Worker){.pool = pool, .scratch = allocate(SCRATCH_FLOATS * sizeof(float))};
    if (!worker->scratch) return false;
    if (pool->threads && pthread_create(&worker->thread, NULL, work, worker)) {
        free(worker->scratch);
        return false;
    }
    pool->threads++;
    return true;
}

Pool *pool_new(int threads) {
    Pool *pool = allocate(sizeof(Pool) + threads * sizeof(Worker));
    if (!pool) return NULL;
    *pool = (Pool){0};
    for (int i = 0; i < 2; i++) {
        Condition *condition = i ? &pool->work : &pool->done;
        pthread_mutex_init(&condition->mutex, NULL);
        pthread_cond_init(&condition->changed, NULL);
    }
    /* Workers start with every signal blocked, so signals go to threads that can handle them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->threads < threads && add_worker(pool)) continue;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->threads == threads) return pool;
    pool_free(pool);
    return NULL;
}

void pool_free(Pool *pool) {
    pool->stopping = true;
    condition_wake(&pool->work);
    for (int i = 0; i < pool->threads; i++) {
        if (i) pthread_join(pool->workers[i].thread, NULL);
        free(pool->workers[i].scratch);
    }
    for (int i = 0; i < 2; i++) {
        Condition *condition = i ? &pool->work : &pool->done;
        pthread_mutex_destroy(&condition->mutex);
        pthread_cond_destroy(&condition->changed);
    }
    free(pool->workspace);
    free(pool);
}

size_t pool_threads(const Pool *pool) { return pool->threads; }

void pool_run(Pool *pool, Task task, const void *job, size_t items) {
    float *scratch = pool->workers[0].scratch;
    if (items < 2 || pool->threads < 2) {
        for (size_t item = 0; item < items; item++) task(job, item, scratch);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->items = items;
    pool->unfinished = items;
    pool->unclaimed = items; /* publishes the job */
    condition_wake(&pool->work);
    take_items(pool, scratch);
    condition_wait(&pool->done, is_done, pool);
}

float *pool_workspace(Pool *pool, size_t floats) {
    if (!pool->workspace || floats > pool->workspace_floats) {
        free(pool->workspace);
        pool->workspace = allocate((floats + 1) * sizeof(float));
        pool->workspace_floats = floats;
    }
    return pool->workspace;
}
