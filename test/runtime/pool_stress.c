/* Every block of every launch must run exactly once, with scratch of its own, while two callers share one pool. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "afe_runtime.h"

enum { MOST_THREADS = 9, MOST_BLOCKS = 70, LAUNCHES = 3000 };

static afe_pool *pool;

static int count(void *const *arguments, void *scratch, int64_t block) {
  volatile int64_t *own = scratch;
  *own = block;
  for (volatile int delay = 0; delay < block % 7 * 100; delay++) {}
  ((int *)arguments[0])[*own]++;
  return block == *(int *)arguments[1];
}

static void *launch_many(void *seed) {
  _Alignas(64) uint8_t scratch[64 * MOST_THREADS];
  afe_context context = {.scratch = scratch, .scratch_bytes = 64, .pool = pool};
  for (int launch = 0; launch < LAUNCHES; launch++) {
    int counts[MOST_BLOCKS] = {0}, blocks = rand_r(seed) % MOST_BLOCKS, failing = rand_r(seed) % 200;
    if (afe_launch(&context, launch, count, (void *[]){counts, &failing}, blocks) != (failing < blocks)) exit(1);
    if (failing < blocks && context.failed_call != launch) exit(2);
    for (int block = 0; block < MOST_BLOCKS; block++)
      if (counts[block] != (block < blocks)) exit(3);
    if (launch % 200 == 0) usleep(rand_r(seed) % 3000); /* about when workers go to sleep */
  }
  return NULL;
}

int main(void) {
  static _Alignas(64) uint8_t memory[AFE_POOL_BYTES(MOST_THREADS)];
  unsigned seeds[] = {1, 2};
  for (int threads = 1; threads <= MOST_THREADS; threads += threads / 2 + 1) {
    pthread_t other;
    afe_pool_stop(afe_pool_start(memory, threads));
    pool = afe_pool_start(memory, threads);
    launch_many(&seeds[0]);
    pthread_create(&other, NULL, launch_many, &seeds[1]);
    launch_many(&seeds[0]);
    pthread_join(other, NULL);
    afe_pool_stop(pool);
  }
  return 0;
}
