/* Opening the accelerator, and the order of its commands.
 *
 * The hardware has no events. Each command says how many commands every queue must have ended before it starts, so
 * `signal` and `wait` only keep those counts. */
#include "afe_mla_driver.h"

#include <stdio.h>
#include <stdlib.h>

void afe_driver_refuse(afe_mla *mla, const char *reason) {
  char text[256];
  snprintf(text, sizeof text, "in step %d, %s", mla->step, reason);
  if (!mla->has_failed) afe_platform_fault(text);
  mla->has_failed = 1;
}

static int is_this_chip(const afe_mla_chip *chip) {
  static const int64_t bytes[] = MEMORY_BYTES;
  if (chip->memories != sizeof bytes / sizeof *bytes) return 0;
  EACH(memory, chip->memories) if (chip->bytes[memory] != bytes[memory]) return 0;
  return 1;
}

afe_mla *afe_mla_open(const afe_mla_chip *chip) {
  afe_mla *mla = calloc(1, sizeof *mla);
  if (!mla || afe_platform_open()) {
    free(mla);
    return NULL;
  }
  mla->chip = *chip;
  if (!is_this_chip(chip)) afe_driver_refuse(mla, "the program was compiled for other memories than this hardware has");
  return mla;
}

int afe_mla_close(afe_mla *mla) {
  if (!mla) return 1;
  int has_failed = mla->has_failed;
  afe_platform_close();
  free(mla);
  return has_failed;
}

void afe_driver_issue(afe_mla *mla, Route route, const uint32_t *body, int words) {
  if (mla->has_failed) return;
  uint32_t header[QUEUES + 1];
  EACH(unit, QUEUES) header[unit] = mla->queues[route.queue].ended[unit];
  /* What the step's first run needs goes before all else. */
  header[QUEUES] = mla->has_computed ? (uint32_t)route.rank : 0;
  mla->has_computed |= route.unit == QUEUE_ARRAY || route.unit == QUEUE_VECTOR;
  mla->queues[route.queue].ended[route.unit] = ++mla->issued.ended[route.unit];
  afe_platform_push(route.unit, route.work, header, body, words);
}

void afe_mla_signal(afe_mla *mla, int queue, int64_t event) {
  if (mla) mla->events[event] = mla->queues[queue];
}

void afe_mla_wait(afe_mla *mla, int queue, int64_t event) {
  if (!mla) return;
  uint32_t *mine = mla->queues[queue].ended, *awaited = mla->events[event].ended;
  EACH(unit, QUEUES) if (mine[unit] < awaited[unit]) mine[unit] = awaited[unit];
}

void afe_mla_finish(afe_mla *mla) {
  if (!mla || mla->has_failed) return;
  mla->has_failed = afe_platform_finish();
  mla->has_computed = 0;
  mla->step++;
}
