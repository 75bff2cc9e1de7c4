/* bandwidth MEGABYTES THREADS: prints the most gigabytes a second at which so much memory can be read again and again.
 * Each thread reads its share from 1, 2, 4 and 8 places at once, and the best counts. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE (2 << 20)
#define AHEAD 16 /* cache lines */
#define ROUNDS 6

typedef long line __attribute__((vector_size(64)));

static long read_all(const line *memory, size_t lines, size_t streams) {
  line sum = {0};
  size_t length = (lines - AHEAD) / streams;
  for (size_t at = 0; at < length; at++)
    for (size_t stream = 0; stream < streams; stream++) {
      __builtin_prefetch(&memory[stream * length + at + AHEAD], 0, 2);
      sum += memory[stream * length + at];
    }
  return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  size_t bytes = (size_t)(atof(argv[1]) * 1e6), threads = (size_t)atoi(argv[2]), share = bytes / sizeof(line) / threads;
  line *memory = aligned_alloc(HUGE_PAGE, (bytes / HUGE_PAGE + 1) * HUGE_PAGE);
  if (!memory) return 1;
  madvise(memory, bytes, MADV_HUGEPAGE);
  memset(memory, 1, bytes);
  double least = 1e9;
  long total = 0;
  for (size_t streams = 1; streams <= 8; streams *= 2)
    for (int round = 0; round < ROUNDS; round++) {
      double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads) reduction(+ : total)
      for (size_t thread = 0; thread < threads; thread++) total += read_all(memory + thread * share, share, streams);
      double seconds = omp_get_wtime() - start;
      if (seconds < least) least = seconds;
    }
  printf("%f\n", bytes / least / 1e9);
  return total == 0;
}
