/* Small loops whose time shows one property of a processor each. VECTOR_BYTES and REGISTERS are defined in front.
 *
 * A probe goes `rounds` times through `bytes` of `buffer`, and returns how many units of its work it did. */
#include <stddef.h>

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

#define LINE 64
#define LINE_VECTORS (LINE / VECTOR_BYTES)
#define SUMS (REGISTERS * 3 / 4)
#define STEPS 1024 /* in a round of a probe that needs no buffer */
#define AHEAD (32 * LINE_VECTORS)

#define UNROLLED _Pragma("GCC unroll 32") for
#define INLINE static inline __attribute__((always_inline))
#define PROBE(name) double name(vector *buffer, size_t bytes, size_t rounds, size_t argument)
#define EACH_ROUND for (size_t round = 0; round < rounds; round++)
#define FORGET_MEMORY() __asm__ volatile("" ::: "memory")
#ifdef __x86_64__ /* where a compiler would load a factor again for each use */
#define KEEP_IN_A_REGISTER(value) __asm__("" : "+v"(value))
#else
#define KEEP_IN_A_REGISTER(value)
#endif

/* The compiler can neither know what is read from these, nor drop what is written. */
static volatile float one = 1;
static volatile vector sink;

INLINE vector ones(void) { return (vector){0} + one; }

/* Integer additions, each of which waits for the last: one a cycle. A processor may lower its clock for vectors, so
 * some run beside them. */
PROBE(cycles) {
  size_t sum = 0;
  vector factor = ones(), beside = ones();
  for (size_t step = 0; step < rounds * STEPS / 32; step++) {
    UNROLLED(int addition = 0; addition < 32; addition++) {
      sum += argument;
      __asm__ volatile("" : "+r"(sum));
    }
    beside += beside * (factor - 1);
  }
  sink = beside;
  return (double)rounds * STEPS;
}

INLINE double multiply_adds(size_t rounds, int count) {
  vector sums[SUMS], factor = ones() / 2, term = ones();
  UNROLLED(int sum = 0; sum < count; sum++) sums[sum] = ones();
  for (size_t step = 0; step < rounds * STEPS; step++)
    UNROLLED(int sum = 0; sum < count; sum++) sums[sum] = sums[sum] * factor + term;
  UNROLLED(int sum = 0; sum < count; sum++) sink = sums[sum];
  return (double)rounds * STEPS * count;
}

PROBE(independent_multiply_adds) { return multiply_adds(rounds, SUMS); }
PROBE(dependent_multiply_adds) { return multiply_adds(rounds, 1); }

PROBE(divisions) {
  vector quotients[8], dividend = ones() * 3;
  UNROLLED(int chain = 0; chain < 8; chain++) quotients[chain] = ones() * 1.7f;
  for (size_t step = 0; step < rounds * STEPS / 8; step++)
    UNROLLED(int chain = 0; chain < 8; chain++) quotients[chain] = dividend / quotients[chain];
  UNROLLED(int chain = 0; chain < 8; chain++) sink = quotients[chain];
  return (double)rounds * STEPS;
}

INLINE double read_streams(const vector *buffer, size_t bytes, size_t rounds, int streams, int prefetches) {
  vector sums[8] = {0};
  size_t length = bytes / VECTOR_BYTES / streams, run = 8 / streams;
  EACH_ROUND {
    for (size_t at = 0; at < length; at += run)
      UNROLLED(int sum = 0; sum < 8; sum++) {
        const vector *source = buffer + sum / run * length + at + sum % run;
        if (prefetches && sum % run % LINE_VECTORS == 0) __builtin_prefetch(source + AHEAD, 0, 2);
        sums[sum] += *source;
      }
    FORGET_MEMORY();
  }
  UNROLLED(int sum = 0; sum < 8; sum++) sink = sums[sum];
  return (double)rounds * bytes;
}

/* Bytes read in order; or prefetched, from eight distant places at once. */
PROBE(reads) { return read_streams(buffer, bytes, rounds, 1, 0); }
PROBE(streamed_reads) { return read_streams(buffer, bytes, rounds, 8, 1); }

/* Bytes written, and read back when all are written. */
PROBE(round_trips) {
  vector value = ones();
  EACH_ROUND {
    for (size_t at = 0; at < bytes / VECTOR_BYTES; at += 4)
      UNROLLED(int next = 0; next < 4; next++) buffer[at + next] = value;
    FORGET_MEMORY();
    read_streams(buffer, bytes, 1, 1, 0);
  }
  return (double)rounds * bytes;
}

#define VECTORS (REGISTERS / 8)
#define MOST_ROWS 6
#define PANEL_BYTES 8192
#define DEPTH (PANEL_BYTES / VECTOR_BYTES / VECTORS)

/* The buffer holds panels of weights. Each goes through `tiles` register tiles, which may each prefetch their share
 * of the next panel. The unit is a byte of weights. */
INLINE double products(const vector *buffer, size_t bytes, size_t rounds, size_t tiles, int rows, int prefetches) {
  float activations[MOST_ROWS][DEPTH];
  for (int at = 0; at < MOST_ROWS * DEPTH; at++) activations[at / DEPTH][at % DEPTH] = one;
  vector sums[MOST_ROWS][VECTORS] = {0};
  size_t stride = PANEL_BYTES / DEPTH / tiles;
  EACH_ROUND for (size_t panel = 0; panel < bytes / PANEL_BYTES; panel++) {
    const vector *weights = buffer + panel * DEPTH * VECTORS;
    const char *next = (const char *)(weights + DEPTH * VECTORS);
    for (size_t tile = 0; tile < tiles; tile++) {
      for (int step = 0; step < DEPTH; step++, next += stride) {
        if (prefetches) __builtin_prefetch(next, 0, 2);
        vector factors[VECTORS];
        UNROLLED(int column = 0; column < VECTORS; column++) {
          factors[column] = weights[step * VECTORS + column];
          KEEP_IN_A_REGISTER(factors[column]);
        }
        UNROLLED(int row = 0; row < rows; row++)
          UNROLLED(int column = 0; column < VECTORS; column++)
            sums[row][column] += activations[row][step] * factors[column];
      }
      FORGET_MEMORY();
    }
  }
  UNROLLED(int row = 0; row < rows; row++)
    UNROLLED(int column = 0; column < VECTORS; column++) sink = sums[row][column];
  return (double)rounds * bytes;
}

PROBE(thin_products) { return products(buffer, bytes, rounds, 1, 3, 0); }
PROBE(plain_products) { return products(buffer, bytes, rounds, argument, MOST_ROWS, 0); }
PROBE(prefetching_products) { return products(buffer, bytes, rounds, argument, MOST_ROWS, 1); }
