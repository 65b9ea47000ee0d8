/* A job's items are dealt out in turn. A thread claims its own one at a time, and then those that
 * the others have left. So one that is asleep or preempted delays only the item it has claimed. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LINE 128 /* the largest cache line in use, Apple's */

/* A waiting thread spins, then yields its core, then sleeps, because the reader and router
 * processes need these cores too. */
#define SPIN_NS 20000
#define YIELD_NS 500000

#define AHEAD_BYTES (512 * 1024) /* that an idle thread prefetches; they must fit its L2 cache */
#define AHEAD_STEP 1024          /* bytes between its looks for work */
#define SEQUEL_BITS 12

/* Threads wait here for a condition that another thread makes true. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    atomic_int sleepers;
} Condition;

typedef struct {
    _Alignas(LINE) atomic_long unclaimed; /* of its own items; under 1 means none */
    _Alignas(LINE) Pool *pool;
    pthread_t thread;
    float *scratch;
    Pool *solo; /* made when it is first needed */
} Worker;

struct Pool {
    /* A thread reads these only after claiming an item, so the job cannot end or be replaced. */
    Task task;
    const void *job;
    size_t items, owners; /* the items are dealt to the last `owners` threads */
    Reading expected;

    _Alignas(LINE) atomic_bool stopping;
    int threads;
    _Alignas(LINE) atomic_size_t unfinished;
    _Alignas(LINE) Condition work, done;

    /* Every pass reads the same matrices in the same order. So this has the matrix that followed
     * each the last time, by a hash of its address. A wrong entry costs only idle time. */
    _Alignas(LINE) Reading sequels[1 << SEQUEL_BITS];
    size_t last_hash;

    float *workspace;
    size_t workspace_floats;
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

static void condition_wait(Condition *condition, bool (*ready)(Worker *), Worker *worker) {
    if (ready(worker)) return;
    for (long long start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < 32; i++) {
            if (ready(worker)) return;
            relax();
        }
        if (waited > SPIN_NS) sched_yield();
    }
    /* All atomics are sequentially consistent, so no wake-up is lost: either condition_wake sees
     * this sleeper, or this thread sees `ready` return true. */
    pthread_mutex_lock(&condition->mutex);
    condition->sleepers++;
    while (!ready(worker)) pthread_cond_wait(&condition->changed, &condition->mutex);
    condition->sleepers--;
    pthread_mutex_unlock(&condition->mutex);
}

static void condition_wake(Condition *condition) {
    if (!condition->sleepers) return;
    pthread_mutex_lock(&condition->mutex);
    pthread_mutex_unlock(&condition->mutex);
    pthread_cond_broadcast(&condition->changed);
}

static bool has_work(Worker *worker) { return worker->unclaimed > 0 || worker->pool->stopping; }
static bool is_done(Worker *worker) { return !worker->pool->unfinished; }

/* The first item that is dealt to a thread, and how many are. */
static size_t first_item(const Worker *worker, size_t owners) {
    return worker - worker->pool->workers - (worker->pool->threads - owners);
}

static size_t items_from(const Pool *pool, size_t first) {
    return (pool->items - first + pool->owners - 1) / pool->owners;
}

/* If it takes any, it also learns what the next job should read. */
static void take_items(Worker *worker, Reading *expected) {
    Pool *pool = worker->pool;
    size_t taken = 0;
    for (int i = 0; i < pool->threads; i++) {
        Worker *owner = &pool->workers[(worker - pool->workers + i) % pool->threads];
        for (long left; owner->unclaimed > 0 && (left = owner->unclaimed--) > 0; taken++) {
            size_t first = first_item(owner, pool->owners), done = items_from(pool, first) - left;
            pool->task(pool->job, first + done * pool->owners, worker->scratch);
        }
    }
    if (!taken) return;
    *expected = pool->expected;
    if ((pool->unfinished -= taken) == 0) condition_wake(&pool->done);
}

/* Prefetches what the thread's own items will read, until there is work. No address can fault. */
static void read_ahead(Worker *worker, Reading r) {
    if (!r.at) return;
    for (size_t item = first_item(worker, r.threads), read = 0;; item += r.threads)
        for (size_t at = item * r.item_bytes; at < (item + 1) * r.item_bytes; at += AHEAD_STEP) {
            if (at >= r.bytes || (read += AHEAD_STEP) > AHEAD_BYTES || has_work(worker)) return;
            for (size_t i = 0; i < AHEAD_STEP; i += 64)
                __builtin_prefetch((const void *)(r.at + at + i), 0, 2);
        }
}

static void *work(void *argument) {
    Worker *worker = argument;
    Reading expected = {0};
    for (;;) {
        condition_wait(&worker->pool->work, has_work, worker);
        if (worker->pool->stopping) return NULL;
        take_items(worker, &expected);
        read_ahead(worker, expected);
    }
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
    memset(pool, 0, sizeof *pool);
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
        if (pool->workers[i].solo) pool_free(pool->workers[i].solo);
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

static void run(Pool *pool, Task task, const void *job, size_t items, size_t owners) {
    Worker *caller = pool->workers, *first_owner = caller + pool->threads - owners;
    if (items < 2 || pool->threads < 2) {
        for (size_t item = 0; item < items; item++) task(job, item, caller->scratch);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->items = items;
    pool->owners = owners;
    pool->expected = pool->sequels[pool->last_hash];
    pool->unfinished = items;
    for (size_t i = 0; i < owners && i < items; i++) /* publishes the job */
        atomic_store_explicit(&first_owner[i].unclaimed, items_from(pool, i), memory_order_release);
    atomic_thread_fence(memory_order_seq_cst); /* one for all the stores, for condition_wake */
    condition_wake(&pool->work);
    /* With few items the caller helps anyway, because all their owners might be preempted. */
    if (first_owner == caller || items < owners) take_items(caller, &(Reading){0});
    condition_wait(&pool->done, is_done, caller);
}

void pool_run(Pool *pool, Task task, const void *job, size_t items) {
    run(pool, task, job, items, pool->threads);
}

typedef struct {
    Pool *pool;
    SoloTask task;
    const void *job;
    atomic_bool *failed;
} SoloJob;

static void solo_item(const void *job, size_t item, float *scratch) {
    const SoloJob *j = job;
    Worker *worker = j->pool->workers;
    while (worker->scratch != scratch) worker++;
    if (!worker->solo) worker->solo = pool_new(1);
    if (!worker->solo || !j->task(j->job, item, worker->solo)) *j->failed = true;
}

bool pool_run_solo(Pool *pool, SoloTask task, const void *job, size_t items) {
    atomic_bool failed = false;
    pool_run(pool, solo_item, &(SoloJob){pool, task, job, &failed}, items);
    return !failed;
}

void pool_run_reading(Pool *pool, Task task, const void *job, size_t items, Reading reading) {
    if (reading.at) {
        pool->sequels[pool->last_hash] = reading;
        pool->last_hash = reading.at * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SEQUEL_BITS);
    }
    run(pool, task, job, items, reading.threads);
}

float *pool_workspace(Pool *pool, size_t floats) {
    if (!pool->workspace || floats > pool->workspace_floats) {
        free(pool->workspace);
        pool->workspace = allocate((floats + 1) * sizeof(float));
        pool->workspace_floats = floats;
    }
    return pool->workspace;
}
