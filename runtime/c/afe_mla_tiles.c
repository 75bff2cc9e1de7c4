/* The model's reads and writes. Each must stay inside its memory, and off any buffer that is in flight. */
#include "afe_mla_model.h"

#include <string.h>

/* A queue's reads, or its writes, of one buffer: the numbers of the last two commands, and the last one's box. */
typedef struct {
  const uint8_t *low, *high;
  int queue, writes, is_home;
  uint32_t last, earlier;
  afe_mla_range box[RANK];
} Use;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t offset_of(const afe_mla_tile *tile, int axis, int64_t i) {
  int64_t block = tile->blocks[axis];
  return block ? i / block * tile->jumps[axis] + i % block * tile->strides[axis] : i * tile->strides[axis];
}

int64_t afe_sim_locate(afe_mla *mla, const afe_mla_tile *tile, int axis, int64_t index) {
  afe_mla_range held = tile->box[axis];
  if (tile->role == AFE_MLA_EXTRA && is_repeated(tile, axis)) return 0;
  int64_t i = held.step == 1 ? index - held.first : (index - held.first) / held.step;
  if (i < 0 || i >= held.count || held.first + i * held.step != index)
    afe_sim_refuse(mla, "the tile at %lld in memory %d does not hold index %lld of axis %d", (long long)tile->address,
                   tile->memory, (long long)index, axis);
  return offset_of(tile, axis, i);
}

static int are_disjoint(const afe_mla_range *a, const afe_mla_range *b) {
  EACH(axis, RANK) if (last_of(a[axis]) < b[axis].first || last_of(b[axis]) < a[axis].first) return 1;
  return 0;
}

/* The start of a tile, once it is known that this queue's current command may touch a box of it. */
static uint8_t *touch(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes) {
  int memory = tile->memory;
  if (memory < 0 || memory >= mla->chip.memories) afe_sim_refuse(mla, "there is no memory %d", memory);
  int is_host = memory == mla->chip.memories - 1;
  int64_t capacity = is_host ? least(tile->host_bytes, mla->chip.bytes[memory]) : mla->chip.bytes[memory];
  int64_t low = tile->address, high = low + size_of(tile->type);
  if (!volume(tile->box)) return NULL;
  for (int axis = 0; axis < RANK; axis++) {
    int64_t last = tile->box[axis].count - 1, block = tile->blocks[axis] ? tile->blocks[axis] : last + 1;
    /* The extremes lie at the ends of the first block, of the last, or of the last whole one. */
    int64_t ends[] = {least(last, block - 1), last - last % block, last, last < block ? 0 : last - last % block - 1};
    int64_t lowest = 0, highest = 0;
    EACH(end, 4) {
      int64_t offset = offset_of(tile, axis, ends[end]);
      lowest = least(lowest, offset), highest = greatest(highest, offset);
    }
    low += lowest, high += highest;
  }
  if (low < 0 || high > capacity)
    afe_sim_refuse(mla, "bytes %lld to %lld are outside the %lld of memory %d", (long long)low, (long long)high,
                   (long long)capacity, memory);

  uint8_t *start = is_host ? tile->host : mla->memories[memory];
  const uint32_t *done = mla->queues[queue].done;
  Use now = {start + low, start + high, queue, writes, tile->home, done[queue], 0, {{0}}}, *mine = NULL;
  Use *uses = afe_sim_grown(mla, &mla->uses, (size_t)(mla->use_count + 1) * sizeof(Use));
  memcpy(now.box, box, sizeof now.box);
  for (Use *use = uses; use < uses + mla->use_count; use++) {
    if (use->low == now.low && use->high == now.high && use->queue == queue && use->writes == writes) mine = use;
    /* Two operands' homes may interleave, as the parts of a concatenation do. */
    if (use->high <= now.low || now.high <= use->low || !(writes || use->writes) || (use->is_home && now.is_home))
      continue;
    int is_beside = use->low == now.low && are_disjoint(use->box, box);
    if ((is_beside ? use->earlier : use->last) > done[use->queue])
      afe_sim_refuse(mla, "queue %d %s the buffer at %lld in memory %d while it is in flight on queue %d", queue,
                     writes ? "writes" : "reads", (long long)tile->address, memory, use->queue);
  }
  if (mine) now.earlier = mine->last;
  else mine = &uses[mla->use_count++];
  *mine = now;
  return start + tile->address;
}

int64_t *afe_sim_offsets(afe_mla *mla, const afe_mla_tile *tile, int axis, afe_mla_range range) {
  int64_t *table = afe_sim_temporary(mla, range.count, sizeof *table);
  /* Without blocks, the first two and the last vouch for the rest. */
  EACH(i, range.count) {
    int follows = i > 1 && i < range.count - 1 && !tile->blocks[axis];
    table[i] = follows ? table[0] + i * (table[1] - table[0])
                       : afe_sim_locate(mla, tile, axis, range.first + i * range.step);
  }
  return table;
}

Rows afe_sim_bare_rows(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes) {
  Rows rows = {touch(mla, queue, tile, box, writes), tile->type, {0}, NULL, box[3].count * box[4].count, 1};
  rows.row = afe_sim_temporary(mla, rows.width, sizeof *rows.row);
  if (!rows.base) return rows;
  int64_t *outer = afe_sim_offsets(mla, tile, 3, box[3]), *inner = afe_sim_offsets(mla, tile, 4, box[4]);
  int64_t *next = rows.row;
  EACH(i, box[3].count) EACH(j, box[4].count) *next++ = outer[i] + inner[j];
  EACH(i, rows.width) rows.is_dense &= rows.row[i] == rows.row[0] + i * size_of(tile->type);
  mla->temporary_count -= 2;
  return rows;
}

Rows afe_sim_rows_of(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes) {
  Rows rows = afe_sim_bare_rows(mla, queue, tile, box, writes);
  for (int axis = 0; axis < 3; axis++) rows.along[axis] = afe_sim_offsets(mla, tile, axis, box[axis]);
  return rows;
}

#define LOAD(T)                                                          \
  {                                                                      \
    typedef T __attribute__((aligned(1))) Loose;                         \
    int64_t n = 0;                                                       \
    for (; rows->is_dense && n + LANES <= rows->width; n += LANES) {     \
      T part[LANES];                                                     \
      memcpy(part, from + rows->row[n], sizeof part);                    \
      EACH(lane, LANES) values[n + lane] = part[lane];                   \
    }                                                                    \
    for (; n < rows->width; n++) values[n] = *(const Loose *)(from + rows->row[n]); \
  }

void afe_sim_load(int32_t *restrict values, const Rows *rows, const uint8_t *from) {
  if (rows->type == AFE_MLA_INT8) LOAD(int8_t)
  else if (rows->type == AFE_MLA_UINT8) LOAD(uint8_t)
  else if (rows->type == AFE_MLA_INT16) LOAD(int16_t)
  else if (rows->type == AFE_MLA_UINT16) LOAD(uint16_t)
  else LOAD(int32_t)
}

void afe_sim_store(const int32_t *values, const Rows *rows, uint8_t *to) {
  const int64_t *row = rows->row, width = rows->width;
  if (size_of(rows->type) == 1) EACH(n, width) to[row[n]] = (uint8_t)values[n];
  else if (size_of(rows->type) == 2) EACH(n, width) memcpy(to + row[n], &(uint16_t){(uint16_t)values[n]}, 2);
  else if (rows->is_dense) memcpy(to + row[0], values, 4 * (size_t)width);
  else EACH(n, width) memcpy(to + row[n], &values[n], 4);
}

void afe_sim_load_box(int32_t *values, Rows rows, const afe_mla_range *box) {
  EACH_ROW(box) afe_sim_load(values, &rows, ROW(rows)), values += rows.width;
}

void afe_sim_store_box(const int32_t *values, Rows rows, const afe_mla_range *box) {
  EACH_ROW(box) afe_sim_store(values, &rows, ROW(rows)), values += rows.width;
}
