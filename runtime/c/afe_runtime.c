/* Kernel launches and the thread pool. Define AFE_NO_THREADS to build with nothing but standard C. */
#if !defined(AFE_NO_THREADS) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L
#endif

#include "afe_runtime.h"

#include <time.h>

static int run_blocks(afe_kernel kernel, void *const *arguments, void *scratch, int64_t begin, int64_t end) {
  int status = 0;
  for (int64_t block = begin; block < end; block++) status |= kernel(arguments, scratch, block);
  return status;
}

size_t afe_pool_bytes(int threads) { return AFE_POOL_BYTES(threads); }

#ifdef AFE_NO_THREADS

static double now(void) { return (double)clock() / CLOCKS_PER_SEC; }

static int run_kernel(afe_context *context, afe_kernel kernel, void *const *arguments, int64_t blocks) {
  return run_blocks(kernel, arguments, context->scratch, 0, blocks);
}

afe_pool *afe_pool_start(void *memory, int threads) {
  (void)memory;
  (void)threads;
  return NULL;
}

void afe_pool_stop(afe_pool *pool) { (void)pool; }

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

/* A launch deals each thread one contiguous share of the blocks, so that a thread tends to read what it wrote in the
 * layer before. A thread takes blocks from the front of its own share, and then from the back of the others'.
 *
 * The launcher waits for blocks, never for threads, so a worker that is asleep, descheduled or lost in a fork delays
 * nothing. A worker reads the job only while it holds unfinished blocks, when the job cannot change. */

/* Longer than the gaps within one run of a model, and short enough that an idle process costs nothing. */
#define SPIN_SECONDS 1e-3
#define SPINS_PER_YIELD 128

typedef struct {
  _Alignas(64) _Atomic uint64_t share; /* the next block in the low half, and the end in the high half */
  _Alignas(64) afe_pool *pool;
  pthread_t thread;
} worker;

struct afe_pool {
  /* Written by the launcher, read by workers. */
  afe_kernel kernel;
  void *const *arguments;
  uint8_t *scratch;
  size_t scratch_bytes;
  int threads;
  atomic_int stopping;

  _Alignas(64) _Atomic uint32_t unfinished;
  atomic_int status;

  _Alignas(64) atomic_int busy;
  atomic_int sleepers; /* those not yet started count too */
  int started;
  pid_t process;
  pthread_mutex_t mutex;
  pthread_cond_t wake;

  worker workers[]; /* the first is the launcher */
};

_Static_assert(sizeof(afe_pool) <= AFE_POOL_BYTES(0), "AFE_POOL_BYTES is too small");
_Static_assert(sizeof(worker) <= AFE_POOL_BYTES(1) - AFE_POOL_BYTES(0), "AFE_POOL_BYTES is too small");

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* One turn of a waiting loop. Now and then it offers the core to a thread that has work, and returns 1. */
static int relax(unsigned *spins) {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
  if (++*spins % SPINS_PER_YIELD) return 0;
  sched_yield();
  return 1;
}

static uint64_t make_share(uint64_t begin, uint64_t end) { return end << 32 | begin; }

static uint32_t blocks_in(uint64_t share) { return (uint32_t)(share >> 32) - (uint32_t)share; }

/* Take part of a share, and return how many blocks that is. The parts shrink, so that threads finish together. */
static uint32_t take(worker *owner, int steal, uint32_t *first) {
  uint64_t share = atomic_load_explicit(&owner->share, memory_order_relaxed);
  while (blocks_in(share)) {
    uint32_t begin = (uint32_t)share, end = (uint32_t)(share >> 32), count = blocks_in(share) / 4;
    if (!count) count = 1;
    uint64_t rest = steal ? make_share(begin, end - count) : make_share(begin + count, end);
    if (atomic_compare_exchange_weak(&owner->share, &share, rest)) {
      *first = steal ? end - count : begin;
      return count;
    }
  }
  return 0;
}

static void work(afe_pool *pool, int self) {
  uint32_t done = 0, first, count;
  for (int step = 0; step < pool->threads; step++) {
    worker *owner = &pool->workers[(self + step) % pool->threads];
    while ((count = take(owner, step, &first))) {
      void *scratch = pool->scratch + (size_t)self * pool->scratch_bytes;
      if (run_blocks(pool->kernel, pool->arguments, scratch, first, (int64_t)first + count)) pool->status = 1;
      done += count;
    }
  }
  if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static int is_wanted(worker *self) { return blocks_in(self->share) || self->pool->stopping; }

static void wait_until_wanted(worker *self) {
  afe_pool *pool = self->pool;
  double deadline = 0;
  for (unsigned spins = 0; !is_wanted(self);) {
    if (!relax(&spins)) continue;
    if (!deadline) deadline = now() + SPIN_SECONDS;
    if (now() < deadline) continue;
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    /* No loop: if the share was stolen while this thread woke, it should spin again, as more launches follow. */
    if (!is_wanted(self)) pthread_cond_wait(&pool->wake, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    deadline = 0;
  }
}

static void *serve(void *argument) {
  worker *self = argument;
  afe_pool *pool = self->pool;
  for (wait_until_wanted(self); !pool->stopping; wait_until_wanted(self)) work(pool, (int)(self - pool->workers));
  return NULL;
}

/* If the system refuses a thread, its share is stolen by the others. */
static void start_workers(afe_pool *pool) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* signals belong to the program's own threads */
  for (pool->started = 1; pool->started < pool->threads; pool->started++) {
    worker *next = &pool->workers[pool->started];
    next->pool = pool;
    if (pthread_create(&next->thread, NULL, serve, next)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void wake_workers(afe_pool *pool) {
  if (pool->process != getpid()) return; /* a forked child has no workers, and the mutex may be locked for ever */
  pthread_mutex_lock(&pool->mutex);
  pool->sleepers = 0;
  pthread_mutex_unlock(&pool->mutex);
  pthread_cond_broadcast(&pool->wake);
  if (!pool->started && !pool->stopping) start_workers(pool);
}

static int run_kernel(afe_context *context, afe_kernel kernel, void *const *arguments, int64_t blocks) {
  afe_pool *pool = context->pool;
  if (!pool || blocks < 2 || blocks > UINT32_MAX || atomic_exchange(&pool->busy, 1))
    return run_blocks(kernel, arguments, context->scratch, 0, blocks);

  pool->kernel = kernel;
  pool->arguments = arguments;
  pool->scratch = context->scratch;
  pool->scratch_bytes = context->scratch_bytes;
  atomic_store_explicit(&pool->status, 0, memory_order_relaxed);
  atomic_store_explicit(&pool->unfinished, (uint32_t)blocks, memory_order_relaxed);
  uint64_t threads = (uint64_t)(blocks < pool->threads ? blocks : pool->threads), total = (uint64_t)blocks;
  for (uint64_t thread = 0; thread < threads; thread++) {
    uint64_t share = make_share(total * thread / threads, total * (thread + 1) / threads);
    atomic_store_explicit(&pool->workers[thread].share, share, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst); /* a worker on its way to sleep sees its share, or is seen here */
  if (pool->sleepers) wake_workers(pool);

  work(pool, 0);
  for (unsigned spins = 0; pool->unfinished;) relax(&spins);
  int status = pool->status;
  atomic_store_explicit(&pool->busy, 0, memory_order_release);
  return status;
}

afe_pool *afe_pool_start(void *memory, int threads) {
  if (!memory || threads < 2) return NULL;
  afe_pool *pool = memset(memory, 0, AFE_POOL_BYTES(threads));
  pool->threads = threads;
  pool->sleepers = threads - 1;
  pool->process = getpid();
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  return pool;
}

void afe_pool_stop(afe_pool *pool) {
  if (!pool || pool->process != getpid()) return;
  pool->stopping = 1;
  wake_workers(pool);
  for (int thread = 1; thread < pool->started; thread++) pthread_join(pool->workers[thread].thread, NULL);
  pthread_cond_destroy(&pool->wake);
  pthread_mutex_destroy(&pool->mutex);
}

#endif

int afe_launch(afe_context *context, int32_t call, afe_kernel kernel, void *const *arguments, int64_t blocks) {
  double start = context->seconds ? now() : 0;
  int status = run_kernel(context, kernel, arguments, blocks);
  if (context->seconds) context->seconds[call] += now() - start;
  if (status) context->failed_call = call;
  return status != 0;
}
