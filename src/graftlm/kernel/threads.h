/* Runs a function on several threads. On Linux those are torch's own, through OpenMP. Elsewhere the kernel keeps a
   pool, since a second OpenMP beside torch's can abort the process. */
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>

#define SPINS 2000 /* A waiting thread looks this often before it offers its core to others. */

typedef void Work(void *job, int thread, int threads);

typedef struct {
    _Alignas(64) atomic_uint arrived;
    _Alignas(64) atomic_uint passed;
} Barrier;

static _Thread_local Barrier *own_barrier;

/* OpenMP's own would sleep whenever the process has more threads than cores, as a server does. */
static void barrier(int threads) {
    if (threads == 1) return;
    Barrier *shared = own_barrier;
    unsigned passed = shared->passed;
    if (++shared->arrived == (unsigned)threads) {
        shared->arrived = 0;
        shared->passed++;
    }
    for (int spins = 0; shared->passed == passed;)
        if (spins < SPINS) spins++;
        else sched_yield();
}

#ifdef _OPENMP
#include <omp.h>

static void in_parallel(Work *work, void *job, int threads) {
    Barrier shared = {0};
#pragma omp parallel num_threads(threads)
    {
        own_barrier = &shared;
        work(job, omp_get_thread_num(), omp_get_num_threads());
    }
}
#else
#include <pthread.h>

#define YIELDS 2000 /* Between two calls, a worker offers its core this often before it sleeps. */

static struct Pool {
    pthread_mutex_t turn, lock; /* One caller has its turn at a time. The lock guards the announcement of a job. */
    pthread_cond_t announced;
    Work *work;
    void *job;
    int threads, workers;
    atomic_uint jobs;
    Barrier barrier;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void *worker(void *number) {
    int thread = (intptr_t)number;
    own_barrier = &pool.barrier;
    pthread_mutex_lock(&pool.lock); /* It is started under the lock, with the job that it is first needed for. */
    for (;;) {
        unsigned seen = pool.jobs;
        Work *work = pool.work;
        void *job = pool.job;
        int threads = pool.threads;
        pthread_mutex_unlock(&pool.lock);
        if (thread < threads) {
            work(job, thread, threads);
            barrier(threads);
            for (int i = 0; i < YIELDS && pool.jobs == seen; i++) sched_yield();
        }
        pthread_mutex_lock(&pool.lock);
        while (pool.jobs == seen) pthread_cond_wait(&pool.announced, &pool.lock);
    }
    return NULL;
}

#ifndef _WIN32
static void forget_workers(void) { pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }
#endif

static void in_parallel(Work *work, void *job, int threads) {
    if (threads == 1) return work(job, 0, 1);
    own_barrier = &pool.barrier;
    pthread_mutex_lock(&pool.turn);
    pthread_mutex_lock(&pool.lock);
    for (pthread_t new; pool.workers + 1 < threads && !pthread_create(&new, NULL, worker, (void *)(intptr_t)(pool.workers + 1));)
        pool.workers++;
    threads = threads < pool.workers + 1 ? threads : pool.workers + 1;
    pool.work = work, pool.job = job, pool.threads = threads, pool.jobs++;
    pthread_cond_broadcast(&pool.announced);
    pthread_mutex_unlock(&pool.lock);
    work(job, 0, threads);
    barrier(threads);
    pthread_mutex_unlock(&pool.turn);
}
#endif

/* A loop over this thread's share of `count` items. */
#define SHARE(i, count) for (Size i = (count) * thread / threads; i < (count) * (thread + 1) / threads; i++)
