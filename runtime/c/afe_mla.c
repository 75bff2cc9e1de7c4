/* A model of the accelerator, on the host. It carries each command out at once, and works out beside that when the
 * hardware would: so it can keep a clock, and refuse what only works because the host does one thing at a time. */
#include "afe_mla.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RANK AFE_MLA_RANK
#define LANES 16 /* Loops of this fixed length are vectorised even at -O2. */
#define PADDING INT64_MIN
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

typedef struct {
  void *data;
  size_t bytes;
} Block;

/* When something happens: at a cycle, and after the first `done[q]` commands of each queue q. */
typedef struct {
  double cycle;
  uint32_t done[AFE_MLA_QUEUES];
} Moment;

/* The times at which a port is busy, in order. */
typedef struct {
  double start, end;
} Busy;

/* A queue's reads, or its writes, of one buffer: the numbers of the last two commands, and the last one's box. */
typedef struct {
  const uint8_t *low, *high;
  int queue, writes, is_home;
  uint32_t last, earlier;
  afe_mla_range box[RANK];
} Use;

/* A box of a tile, as rows: the first three axes pick a row, and the last two make it up. */
typedef struct {
  uint8_t *base;
  afe_mla_type type;
  int64_t *along[3], *row, width;
  int is_dense;
} Rows;

struct afe_mla {
  afe_mla_chip chip;
  uint8_t *memories[AFE_MLA_MEMORIES];
  Moment queues[AFE_MLA_QUEUES], events[AFE_MLA_EVENTS];
  Block busy[AFE_MLA_PORTS], uses, accumulators, temporaries[256];
  int64_t busy_count[AFE_MLA_PORTS], use_count, temporary_count, step, drain;
  afe_mla_counts counts;
  int has_failed;
  jmp_buf refusal;
};

static const int SIZES[] = {1, 1, 2, 2, 4, 4};
static _Thread_local char fault[256];
static _Thread_local afe_mla_counts *records;
static _Thread_local int64_t records_left;

/* Starts a command, and is where a refusal lands. */
#define COMMAND(mla)                                      \
  if (!(mla) || (mla)->has_failed) return;                \
  if (setjmp((mla)->refusal)) return;                     \
  (mla)->temporary_count = 0

__attribute__((noreturn, format(printf, 2, 3))) static void refuse(afe_mla *mla, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = snprintf(fault, sizeof fault, "in step %lld, ", (long long)mla->step);
  vsnprintf(fault + length, sizeof fault - (size_t)length, format, arguments);
  va_end(arguments);
  mla->has_failed = 1;
  longjmp(mla->refusal, 1);
}

static void *grown(afe_mla *mla, Block *block, size_t bytes) {
  if (bytes > block->bytes || !block->data) {
    void *data = realloc(block->data, 2 * bytes + 64);
    if (!data) refuse(mla, "the host ran out of memory");
    *block = (Block){data, 2 * bytes + 64};
  }
  return block->data;
}

/* Memory for the rest of this command. */
static void *temporary(afe_mla *mla, int64_t count, size_t size) {
  if (mla->temporary_count == sizeof mla->temporaries / sizeof(Block)) refuse(mla, "a command has too many operands");
  return grown(mla, &mla->temporaries[mla->temporary_count++], (size_t)count * size);
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t padded(int64_t count) { return (count + LANES - 1) / LANES * LANES; }
static int64_t last_of(afe_mla_range range) { return range.first + (range.count - 1) * range.step; }

static int64_t volume(const afe_mla_range *box) {
  return box[0].count * box[1].count * box[2].count * box[3].count * box[4].count;
}

/* ---- Time ---- */

/* Take the earliest `cycles` after `start` in which a port is free, and return when they end. */
static double occupy(afe_mla *mla, int port, double start, double cycles) {
  int64_t count = mla->busy_count[port], first = 0;
  Busy *busy = grown(mla, &mla->busy[port], (size_t)(count + 1) * sizeof(Busy));
  for (int64_t beyond = count; first < beyond;) {
    int64_t middle = (first + beyond) / 2;
    if (busy[middle].end < start) first = middle + 1;
    else beyond = middle;
  }
  Busy taken = {start, start + cycles};
  int64_t next = first;
  for (; next < count && busy[next].start < taken.end; next++) {
    taken.end += busy[next].end - fmax(busy[next].start, start);
    taken.start = fmin(taken.start, busy[next].start);
  }
  memmove(&busy[first + 1], &busy[next], (size_t)(count - next) * sizeof(Busy));
  busy[first] = taken;
  mla->busy_count[port] = count + 1 - (next - first);
  return taken.end;
}

static double carry(afe_mla *mla, int memory, afe_mla_role role, afe_mla_direction way, double start, int64_t bytes) {
  int port = mla->chip.ports[(memory * 4 + (int)role) * 4 + (int)way];
  if (port < 0) refuse(mla, "memory %d has no port for this transfer", memory);
  return bytes ? occupy(mla, port, start, ceil(8.0 * (double)bytes / (double)mla->chip.bandwidths[port])) : start;
}

static Moment *queue_of(afe_mla *mla, int queue) {
  if (queue < 0 || queue >= AFE_MLA_QUEUES) refuse(mla, "there is no queue %d", queue);
  return &mla->queues[queue];
}

static Moment *event_of(afe_mla *mla, int64_t event) {
  if (event < 0 || event >= AFE_MLA_EVENTS) refuse(mla, "there is no event %lld", (long long)event);
  return &mla->events[event];
}

void afe_mla_signal(afe_mla *mla, int queue, int64_t event) {
  COMMAND(mla);
  *event_of(mla, event) = *queue_of(mla, queue);
}

void afe_mla_wait(afe_mla *mla, int queue, int64_t event) {
  COMMAND(mla);
  Moment *now = queue_of(mla, queue), then = *event_of(mla, event);
  now->cycle = fmax(now->cycle, then.cycle);
  EACH(q, AFE_MLA_QUEUES) now->done[q] = now->done[q] > then.done[q] ? now->done[q] : then.done[q];
}

/* ---- Addresses ---- */

static int64_t offset_of(const afe_mla_tile *tile, int axis, int64_t i) {
  int64_t block = tile->blocks[axis];
  return block ? i / block * tile->jumps[axis] + i % block * tile->strides[axis] : i * tile->strides[axis];
}

static int is_repeated(const afe_mla_tile *tile, int axis) { return tile->box[axis].count == 1 && !tile->strides[axis]; }

static int64_t locate(afe_mla *mla, const afe_mla_tile *tile, int axis, int64_t index) {
  afe_mla_range held = tile->box[axis];
  if (tile->role == AFE_MLA_EXTRA && is_repeated(tile, axis)) return 0;
  int64_t i = held.step == 1 ? index - held.first : (index - held.first) / held.step;
  if (i < 0 || i >= held.count || held.first + i * held.step != index)
    refuse(mla, "the tile at %lld in memory %d does not hold index %lld of axis %d", (long long)tile->address,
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
  if (memory < 0 || memory >= mla->chip.memories) refuse(mla, "there is no memory %d", memory);
  int is_host = memory == mla->chip.memories - 1;
  int64_t capacity = is_host ? least(tile->host_bytes, mla->chip.bytes[memory]) : mla->chip.bytes[memory];
  int64_t low = tile->address, high = low + SIZES[tile->type];
  if (!volume(tile->box)) return NULL;
  for (int axis = 0; axis < RANK; axis++) {
    int64_t last = tile->box[axis].count - 1, block = tile->blocks[axis] ? tile->blocks[axis] : last + 1;
    int64_t ends[] = {least(last, block - 1), last - last % block, last, last < block ? 0 : last - last % block - 1};
    int64_t lowest = 0, highest = 0;
    EACH(end, 4) {
      int64_t offset = offset_of(tile, axis, ends[end]);
      lowest = least(lowest, offset), highest = -least(-highest, -offset);
    }
    low += lowest, high += highest;
  }
  if (low < 0 || high > capacity)
    refuse(mla, "bytes %lld to %lld are outside the %lld of memory %d", (long long)low, (long long)high,
           (long long)capacity, memory);

  uint8_t *start = is_host ? tile->host : mla->memories[memory];
  const uint32_t *done = mla->queues[queue].done;
  Use now = {start + low, start + high, queue, writes, tile->home, done[queue], 0, {{0}}}, *mine = NULL;
  Use *uses = grown(mla, &mla->uses, (size_t)(mla->use_count + 1) * sizeof(Use));
  memcpy(now.box, box, sizeof now.box);
  for (Use *use = uses; use < uses + mla->use_count; use++) {
    if (use->low == now.low && use->queue == queue && use->writes == writes) mine = use;
    /* Two operands' homes may interleave, as the parts of a concatenation do. */
    if (use->high <= now.low || now.high <= use->low || !(writes || use->writes) || (use->is_home && now.is_home))
      continue;
    int is_beside = use->low == now.low && are_disjoint(use->box, box);
    if ((is_beside ? use->earlier : use->last) > done[use->queue])
      refuse(mla, "queue %d %s the buffer at %lld in memory %d while it is in flight on queue %d", queue,
             writes ? "writes" : "reads", (long long)tile->address, memory, use->queue);
  }
  if (mine) now.earlier = mine->last, now.high = mine->high > now.high ? mine->high : now.high;
  *(mine ? mine : &uses[mla->use_count++]) = now;
  return start + tile->address;
}

static int64_t *offsets(afe_mla *mla, const afe_mla_tile *tile, int axis, afe_mla_range range) {
  int64_t *table = temporary(mla, range.count, sizeof *table);
  /* Without blocks, the first two and the last vouch for the rest. */
  EACH(i, range.count) {
    int follows = i > 1 && i < range.count - 1 && !tile->blocks[axis];
    table[i] = follows ? table[0] + i * (table[1] - table[0]) : locate(mla, tile, axis, range.first + i * range.step);
  }
  return table;
}

/* Without the tables of the first three axes. */
static Rows bare_rows(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes) {
  Rows rows = {touch(mla, queue, tile, box, writes), tile->type, {0}, NULL, box[3].count * box[4].count, 1};
  rows.row = temporary(mla, rows.width, sizeof *rows.row);
  if (!rows.base) return rows;
  int64_t *outer = offsets(mla, tile, 3, box[3]), *inner = offsets(mla, tile, 4, box[4]), *next = rows.row;
  EACH(i, box[3].count) EACH(j, box[4].count) *next++ = outer[i] + inner[j];
  EACH(i, rows.width) rows.is_dense &= rows.row[i] == rows.row[0] + i * SIZES[tile->type];
  mla->temporary_count -= 2;
  return rows;
}

static Rows rows_of(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes) {
  Rows rows = bare_rows(mla, queue, tile, box, writes);
  for (int axis = 0; axis < 3; axis++) rows.along[axis] = offsets(mla, tile, axis, box[axis]);
  return rows;
}

#define EACH_ROW(box) EACH(i, (box)[0].count) EACH(j, (box)[1].count) EACH(k, (box)[2].count)
#define ROW(rows) ((rows).base + (rows).along[0][i] + (rows).along[1][j] + (rows).along[2][k])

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

/* A float arrives as its bits. */
static void load(int32_t *restrict values, const Rows *rows, const uint8_t *from) {
  if (rows->type == AFE_MLA_INT8) LOAD(int8_t)
  else if (rows->type == AFE_MLA_UINT8) LOAD(uint8_t)
  else if (rows->type == AFE_MLA_INT16) LOAD(int16_t)
  else if (rows->type == AFE_MLA_UINT16) LOAD(uint16_t)
  else LOAD(int32_t)
}

static void store(const int32_t *values, const Rows *rows, uint8_t *to) {
  const int64_t *row = rows->row, width = rows->width;
  if (SIZES[rows->type] == 1) EACH(n, width) to[row[n]] = (uint8_t)values[n];
  else if (SIZES[rows->type] == 2) EACH(n, width) memcpy(to + row[n], &(uint16_t){(uint16_t)values[n]}, 2);
  else if (rows->is_dense) memcpy(to + row[0], values, 4 * (size_t)width);
  else EACH(n, width) memcpy(to + row[n], &values[n], 4);
}

/* ---- Post-processing ---- */

static float as_float(int32_t bits) { return (union { int32_t bits; float number; }){bits}.number; }
static int32_t as_bits(float number) { return (union { float number; int32_t bits; }){number}.bits; }

static void look_up(afe_mla *mla, int queue, const afe_mla_tile *table, int32_t *values, int64_t count) {
  afe_mla_range all[RANK] = {{0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, 256, 1}};
  Rows rows = bare_rows(mla, queue, table, all, 0);
  int32_t entries[256];
  if (!rows.base) refuse(mla, "a table is empty");
  load(entries, &rows, rows.base);
  EACH(n, count) values[n] = entries[values[n] & 255];
}

static void requantize(afe_mla *mla, int queue, const afe_mla_post *post, const afe_mla_range *box, int32_t *values) {
  int64_t width = box[3].count * box[4].count, count = post->count;
  int32_t *operands = temporary(mla, count * width, sizeof *operands);
  float *totals = temporary(mla, width, sizeof *totals);
  float low = (float)(post->low - post->zero), high = (float)(post->high - post->zero);
  Rows *rows = temporary(mla, count, sizeof *rows);
  const uint8_t **loaded = temporary(mla, count, sizeof *loaded);
  EACH(s, count) {
    afe_mla_source source = post->sources[s];
    int32_t number = s % 3 == 2 || s >= count / 3 * 3 ? as_bits((float)source.number) : (int32_t)source.number;
    if (source.tile) rows[s] = rows_of(mla, queue, source.tile, box, 0), loaded[s] = NULL;
    else EACH(n, width) operands[s * width + n] = number;
  }
  EACH_ROW(box) {
    EACH(s, count) {
      if (post->sources[s].is_running) memcpy(operands + s * width, values, 4 * (size_t)width);
      if (post->sources[s].tile && loaded[s] != ROW(rows[s])) load(operands + s * width, &rows[s], loaded[s] = ROW(rows[s]));
    }
    EACH(term, count / 3) {
      const int32_t *x = operands + 3 * term * width, *bias = x + width, *multiplier = bias + width;
      EACH(n, width) {
        float product = (float)(int32_t)((uint32_t)x[n] + (uint32_t)bias[n]) * as_float(multiplier[n]);
        totals[n] = term ? totals[n] + product : product;
      }
    }
    EACH(n, width) {
      float total = count % 3 ? totals[n] + as_float(operands[(count - 1) * width + n]) : totals[n];
      total = total > low ? total : low; /* which is also where NaN goes */
      values[n] = (int32_t)rintf(total < high ? total : high) + post->zero;
    }
    values += width;
  }
}

/* In place, on the dense values of a box. */
static void process(afe_mla *mla, int queue, const afe_mla_post *post, const afe_mla_range *box, int32_t *values) {
  if (!post->before) return;
  process(mla, queue, post->before, box, values);
  int64_t temporaries = mla->temporary_count;
  if (post->table) look_up(mla, queue, post->table, values, volume(box));
  else requantize(mla, queue, post, box, values);
  mla->temporary_count = temporaries;
}

static const afe_mla_tile *tile_of(const afe_mla_post *post, int source) {
  return source < post->count ? post->sources[source].tile : post->table;
}

/* Count and time what post-processing reads for a box, each tile once. Returns when the last of it has arrived. */
static double read_extras(afe_mla *mla, const afe_mla_post *post, const afe_mla_range *box, int memory, double start) {
  double end = start;
  for (const afe_mla_post *link = post; link; link = link->before) {
    for (int source = 0; source <= link->count; source++) {
      const afe_mla_tile *tile = tile_of(link, source);
      int is_new = tile != NULL;
      for (const afe_mla_post *other = link; other; other = other->before)
        for (int rival = other == link ? source + 1 : 0; rival <= other->count; rival++)
          is_new &= tile_of(other, rival) != tile;
      if (!is_new) continue;
      int64_t bytes = SIZES[tile->type] * (link->table ? 256 : 1);
      for (int axis = 0; axis < RANK; axis++) bytes *= link->table || is_repeated(tile, axis) ? 1 : box[axis].count;
      mla->counts.bytes[tile->memory][memory] += bytes;
      end = fmax(end, carry(mla, tile->memory, tile->role, AFE_MLA_TO_LOWER, start, bytes));
    }
  }
  return end;
}

/* ---- DMA ---- */

static Moment *issue(afe_mla *mla, int queue) {
  Moment *now = queue_of(mla, queue);
  now->done[queue]++;
  return now;
}

static void load_box(int32_t *values, Rows rows, const afe_mla_range *box) {
  EACH_ROW(box) load(values, &rows, ROW(rows)), values += rows.width;
}

static void store_box(const int32_t *values, Rows rows, const afe_mla_range *box) {
  EACH_ROW(box) store(values, &rows, ROW(rows)), values += rows.width;
}

static void transfer(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                     const afe_mla_post *post) {
  const afe_mla_range *box = (source->memory < target->memory ? source : target)->box;
  Moment *now = issue(mla, queue);
  int64_t elements = volume(box), size = SIZES[target->type];
  if (!elements) return;
  if (post ? source->type != AFE_MLA_INT32 : SIZES[source->type] != size) refuse(mla, "a transfer's types differ");
  Rows from = rows_of(mla, queue, source, box, 0), to = rows_of(mla, queue, target, box, 1);
  double start = now->cycle, end = start;
  if (!post && from.is_dense && to.is_dense) {
    EACH_ROW(box) memcpy(ROW(to) + to.row[0], ROW(from) + from.row[0], (size_t)(to.width * size));
  } else {
    int32_t *values = temporary(mla, elements, sizeof *values);
    load_box(values, from, box);
    if (post) process(mla, queue, post, box, values), end = read_extras(mla, post, box, source->memory, start);
    store_box(values, to, box);
  }
  int rises = source->memory < target->memory, falls = source->memory > target->memory;
  afe_mla_direction out = rises ? AFE_MLA_TO_HIGHER : AFE_MLA_TO_LOWER;
  afe_mla_direction in = falls ? AFE_MLA_FROM_HIGHER : AFE_MLA_FROM_LOWER;
  end = fmax(end, carry(mla, source->memory, source->role, out, start, elements * SIZES[source->type]));
  now->cycle = fmax(end, carry(mla, target->memory, target->role, in, start, elements * size));
  mla->counts.bytes[source->memory][target->memory] += elements * size;
}

void afe_mla_dma(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                 const afe_mla_post *post) {
  COMMAND(mla);
  transfer(mla, queue, target, source, post);
}

static void fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value) {
  Moment *now = issue(mla, queue);
  int64_t bytes = volume(target->box) * SIZES[target->type];
  if (!bytes) return;
  Rows rows = rows_of(mla, queue, target, target->box, 1);
  int32_t *values = temporary(mla, rows.width, sizeof *values);
  EACH(n, rows.width) values[n] = value;
  EACH_ROW(target->box) store(values, &rows, ROW(rows));
  now->cycle = carry(mla, target->memory, target->role, AFE_MLA_FROM_LOWER, now->cycle, bytes);
  mla->counts.bytes[target->memory][target->memory] += bytes;
}

void afe_mla_fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value) {
  COMMAND(mla);
  fill(mla, queue, target, value);
}

/* ---- The array ---- */

/* For each output and tap along one axis of the window, the image's offset, or PADDING. */
static int64_t *window_offsets(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops,
                               const afe_mla_tile *image, int axis) {
  afe_mla_range outputs = loops[AFE_MLA_OY + axis], taps = loops[AFE_MLA_FY + axis];
  int64_t *table = temporary(mla, outputs.count * taps.count, sizeof *table), *next = table;
  EACH(output, outputs.count) EACH(tap, taps.count) {
    int64_t at = (outputs.first + output) * layer->strides[axis] + (taps.first + tap) * layer->dilations[axis];
    at -= layer->padding[axis];
    *next++ = at < 0 || at >= layer->lengths[axis] ? PADDING : locate(mla, image, 1 + axis, at);
  }
  return table;
}

/* sums[k] += the sum over taps and channels of patch[tap][channel] * weights[tap][channel][k], for LANES values of k. */
static void multiply(int32_t *restrict sums, const int32_t *patch, int64_t patch_step, const int32_t *weights,
                     int64_t weight_step, int64_t taps, int64_t channels) {
  typedef uint32_t Half __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
  Half low = ((Half *)sums)[0], high = ((Half *)sums)[1];
  EACH(tap, taps) EACH(c, channels) {
    uint32_t x = (uint32_t)patch[tap * patch_step + c];
    low += x * ((const Half *)weights)[0];
    high += x * ((const Half *)weights)[1];
    weights += weight_step;
  }
  ((Half *)sums)[0] = low, ((Half *)sums)[1] = high;
}

/* Each lane on its own, as in a pool or a depthwise convolution. */
static void combine(afe_mla_combine by, int32_t *restrict sums, const int32_t *restrict x, const int32_t *restrict w) {
  if (w) EACH(n, LANES) sums[n] = (int32_t)((uint32_t)sums[n] + (uint32_t)x[n] * (uint32_t)w[n]);
  else if (by == AFE_MLA_ADD) EACH(n, LANES) sums[n] = (int32_t)((uint32_t)sums[n] + (uint32_t)x[n]);
  else if (by == AFE_MLA_MAX) EACH(n, LANES) sums[n] = sums[n] > x[n] ? sums[n] : x[n];
  else EACH(n, LANES) sums[n] = sums[n] < x[n] ? sums[n] : x[n];
}

static int32_t *zeroed(afe_mla *mla, int64_t count) {
  return memset(temporary(mla, count, sizeof(int32_t)), 0, (size_t)count * sizeof(int32_t));
}

/* Add a box of the loops to the dense sums of its outputs. */
static void accumulate(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops, const afe_mla_tile *image,
                       const afe_mla_tile *weights, int32_t *sums) {
  int64_t groups = loops[AFE_MLA_G].count, filters = loops[AFE_MLA_K].count, channels = loops[AFE_MLA_C].count;
  int64_t height = loops[AFE_MLA_FY].count, width = loops[AFE_MLA_FX].count, taps = height * width;
  int64_t lanes = groups * filters, depth = groups * channels, step = padded(lanes);
  afe_mla_range seen[RANK] = {loops[AFE_MLA_B], image->box[1], image->box[2], loops[AFE_MLA_G], loops[AFE_MLA_C]};
  Rows pixels = bare_rows(mla, 0, image, seen, 0);
  int64_t *ys = window_offsets(mla, layer, loops, image, 0), *xs = window_offsets(mla, layer, loops, image, 1);
  int64_t *batches = offsets(mla, image, 0, seen[0]);
  /* Whole vectors are read and written, so each array has some spare lanes. */
  int32_t *patch = zeroed(mla, taps * depth + LANES), *row = zeroed(mla, lanes + LANES);
  int32_t *factors = weights ? zeroed(mla, taps * channels * step + LANES) : NULL;
  if (weights) {
    afe_mla_range box[RANK] = {loops[AFE_MLA_FY], loops[AFE_MLA_FX], loops[AFE_MLA_C], seen[3], loops[AFE_MLA_K]};
    Rows rows = rows_of(mla, 0, weights, box, 0);
    int32_t *next = factors;
    EACH_ROW(box) load(next, &rows, ROW(rows)), next += step;
  } else if (filters * channels != 1) {
    refuse(mla, "a layer without weights has no loops K and C");
  }
  EACH_ROW(loops) {
    int32_t *next = patch;
    EACH(fy, height) EACH(fx, width) {
      int64_t y = ys[j * height + fy], x = xs[k * width + fx];
      if (y == PADDING || x == PADDING) EACH(n, depth) next[n] = layer->fill;
      else load(next, &pixels, pixels.base + batches[i] + y + x);
      next += depth;
    }
    if (filters * channels == 1) {
      memcpy(row, sums, 4 * (size_t)lanes);
      EACH(tap, taps) for (int64_t n = 0; n < lanes; n += LANES)
        combine(layer->combine, row + n, patch + tap * depth + n, factors ? factors + tap * step + n : NULL);
      memcpy(sums, row, 4 * (size_t)lanes);
    } else {
      EACH(g, groups) {
        memcpy(row, sums + g * filters, 4 * (size_t)filters);
        for (int64_t n = 0; n < filters; n += LANES)
          multiply(row + n, patch + g * channels, depth, factors + g * filters + n, step, taps, channels);
        memcpy(sums + g * filters, row, 4 * (size_t)filters);
      }
    }
    sums += lanes;
  }
}

/* Where the array keeps unfinished sums. Its registers are not modelled, so this is a shadow of the output's tile. */
static Rows accumulators(afe_mla *mla, const afe_mla_tile *output, const afe_mla_range *box) {
  afe_mla_tile shadow = {.type = AFE_MLA_INT32};
  int64_t bytes = 4;
  for (int axis = RANK; axis--; bytes *= output->box[axis].count)
    shadow.box[axis] = output->box[axis], shadow.strides[axis] = bytes;
  Rows rows = {grown(mla, &mla->accumulators, (size_t)bytes), shadow.type, {0}, NULL, box[3].count * box[4].count, 0};
  int64_t *outer = offsets(mla, &shadow, 3, box[3]), *inner = offsets(mla, &shadow, 4, box[4]);
  int64_t *next = rows.row = temporary(mla, rows.width, sizeof *rows.row);
  EACH(i, box[3].count) EACH(j, box[4].count) *next++ = outer[i] + inner[j];
  for (int axis = 0; axis < 3; axis++) rows.along[axis] = offsets(mla, &shadow, axis, box[axis]);
  rows.is_dense = box[3].count == 1;
  return rows;
}

static void keep_time(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops) {
  int64_t steps = 1, all_steps = 1;
  EACH(loop, AFE_MLA_LOOPS) {
    steps *= (loops[loop].count + layer->unrolls[loop] - 1) / layer->unrolls[loop];
    all_steps *= (layer->sizes[loop] + layer->unrolls[loop] - 1) / layer->unrolls[loop];
  }
  double start = mla->queues[0].cycle, share = (double)steps / (double)all_steps;
  double end = start + share * (double)layer->cycles;
  for (int port = 0; port < AFE_MLA_PORTS; port++)
    if (layer->port_cycles[port]) end = fmax(end, occupy(mla, port, start, share * (double)layer->port_cycles[port]));
  mla->queues[0].cycle = end;
  mla->counts.array_steps += steps;
  mla->drain = layer->drain;
}

static void run_array(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops, const afe_mla_tile *output,
                      const afe_mla_tile *image, const afe_mla_tile *weights, const afe_mla_post *post) {
  int is_first = 1, is_last = 1;
  EACH(loop, AFE_MLA_LOOPS) {
    if (loops[loop].count < 1 || loops[loop].step != 1) refuse(mla, "a loop of the array is empty, or has gaps");
    is_first &= loop < RANK || loops[loop].first == 0;
    is_last &= loop < RANK || last_of(loops[loop]) == layer->sizes[loop] - 1;
  }
  if (!post && output->type != AFE_MLA_INT32) refuse(mla, "sums need a tile of int32");
  issue(mla, 0);
  int32_t *sums = temporary(mla, volume(loops), sizeof *sums);
  Rows target = rows_of(mla, 0, output, loops, 1);
  Rows kept = post && !(is_first && is_last) ? accumulators(mla, output, loops) : target;
  int32_t start = layer->combine == AFE_MLA_MAX ? INT32_MIN : layer->combine == AFE_MLA_MIN ? INT32_MAX : 0;
  if (is_first) EACH(n, volume(loops)) sums[n] = start;
  else load_box(sums, kept, loops);
  accumulate(mla, layer, loops, image, weights, sums);
  if (post && is_last) process(mla, 0, post, loops, sums);
  store_box(sums, is_last ? target : kept, loops);
  keep_time(mla, layer, loops);
}

void afe_mla_mac(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range loops[AFE_MLA_LOOPS],
                 const afe_mla_tile *output, const afe_mla_tile *image, const afe_mla_tile *weights,
                 const afe_mla_post *post) {
  COMMAND(mla);
  run_array(mla, layer, loops, output, image, weights, post);
}

/* ---- Programs ---- */

void afe_mla_finish(afe_mla *mla) {
  if (!mla || mla->has_failed) return;
  double end = 0;
  EACH(queue, AFE_MLA_QUEUES) end = fmax(end, mla->queues[queue].cycle);
  mla->counts.cycles = llround(end) + mla->drain;
  if (records_left > 0) *records++ = mla->counts, records_left--;
  memset(&mla->counts, 0, sizeof mla->counts);
  memset(mla->queues, 0, sizeof mla->queues);
  memset(mla->events, 0, sizeof mla->events);
  memset(mla->busy_count, 0, sizeof mla->busy_count);
  mla->use_count = mla->drain = 0;
  mla->step++;
}

afe_mla *afe_mla_open(const afe_mla_chip *chip) {
  afe_mla *mla = calloc(1, sizeof *mla);
  if (!mla) return NULL;
  mla->chip = *chip;
  fault[0] = 0;
  EACH(memory, chip->memories - 1) {
    if ((mla->memories[memory] = malloc((size_t)chip->bytes[memory] + 1))) continue;
    afe_mla_close(mla);
    return NULL;
  }
  return mla;
}

int afe_mla_close(afe_mla *mla) {
  if (!mla) return snprintf(fault, sizeof fault, "the host has no room for the accelerator's memories"), 1;
  int has_failed = mla->has_failed;
  EACH(memory, AFE_MLA_MEMORIES) free(mla->memories[memory]);
  EACH(port, AFE_MLA_PORTS) free(mla->busy[port].data);
  for (size_t n = 0; n < sizeof mla->temporaries / sizeof(Block); n++) free(mla->temporaries[n].data);
  free(mla->uses.data), free(mla->accumulators.data), free(mla);
  return has_failed;
}

void afe_mla_record(afe_mla_counts *counts, int64_t steps) { records = counts, records_left = steps; }

const char *afe_mla_fault(void) {
  static _Thread_local char told[sizeof fault];
  memcpy(told, fault, sizeof fault);
  fault[0] = 0;
  return told;
}
