/* What generated code needs from the runtime. */
#ifndef AFE_RUNTIME_H
#define AFE_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

/* A kernel computes one of its independent blocks. It keeps no state and calls only libm.
 * It returns 0, or 1 if an index in its input was out of range. */
typedef int (*afe_kernel)(void *const *arguments, void *scratch, int64_t block);

typedef struct afe_pool afe_pool;

/* The memory and threads of one run. Weights, arena and scratch are aligned to 64 bytes. */
typedef struct afe_context {
  const uint8_t *weights;
  uint8_t *arena;
  uint8_t *scratch; /* `scratch_bytes` for each thread */
  size_t scratch_bytes;
  afe_pool *pool;      /* NULL runs everything on the caller's thread */
  double *seconds;     /* NULL, or one running total of time for each call */
  int32_t failed_call; /* set when afe_launch returns 1 */
  int (*poll)(void);   /* NULL, or called between launches about ten times a second. Nonzero stops the run */
  double next_poll;    /* when that is due. Set it to 0 before a run, or to infinity for no polls */
} afe_context;

/* An entry function runs a chain of native stages. `io` holds its inputs, then its outputs, all dense, and then
 * the state's memory, if there is any. If the model has run-time sizes, an array of their values as int64_t comes last,
 * and the function fills in those that come from data.
 * It returns 0, or 1 if a launch failed, or AFE_BAD_SIZE if a size from data is outside its range. */
#define AFE_BAD_SIZE 3
typedef int (*afe_entry)(afe_context *context, void *const *io);

/* Run blocks 0 to `blocks` - 1 of a kernel and wait for them. `call` numbers the call site. Whatever floating-point
 * mode the caller has set, every block runs in the default one. Returns 1 if a block failed or `poll` said to stop. */
int afe_launch(afe_context *context, int32_t call, afe_kernel kernel, void *const *arguments, int64_t blocks);

/* A pool lives in memory that its user provides, aligned to 64 bytes. */
#define AFE_POOL_BYTES(threads) (512 + 128 * (size_t)(threads))
size_t afe_pool_bytes(int threads);

/* Make a pool of `threads` threads, the caller's included. The others start with the first launch that needs them.
 * Contexts may share a pool: a launch that finds it busy runs on its caller's thread, as may one in a forked child.
 * Returns NULL, which is a valid pool, for one thread or if AFE_NO_THREADS was defined. */
afe_pool *afe_pool_start(void *memory, int threads);

/* Wait for the threads to end. The memory is then free. */
void afe_pool_stop(afe_pool *pool);

#endif
