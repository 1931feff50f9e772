/* Runs a function on several threads. On Linux those are torch's own, through OpenMP. Elsewhere the kernel keeps a
   pool, since a second OpenMP beside torch's can abort the process. */
typedef void Work(void *job, int thread, int threads);

#ifdef _OPENMP
#include <omp.h>

static void barrier(int threads) {
#pragma omp barrier
}

static void in_parallel(Work *work, void *job, int threads) {
#pragma omp parallel num_threads(threads)
    work(job, omp_get_thread_num(), omp_get_num_threads());
}
#else
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>

#define SPINS 2000  /* A waiting thread looks this often before it offers its core to others. */
#define YIELDS 2000 /* Between two calls, a worker does that this often before it sleeps. */

static struct Pool {
    pthread_mutex_t turn, lock; /* One caller has its turn at a time. The lock guards the announcement of a job. */
    pthread_cond_t announced;
    Work *work;
    void *job;
    int threads, workers;
    atomic_uint jobs, arrived, barriers;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void barrier(int threads) {
    if (threads == 1) return;
    unsigned passed = pool.barriers;
    if (++pool.arrived == (unsigned)threads) {
        pool.arrived = 0;
        pool.barriers++;
    }
    for (int spins = 0; pool.barriers == passed;)
        if (spins < SPINS) spins++;
        else sched_yield();
}

static void *worker(void *number) {
    int thread = (intptr_t)number;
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
