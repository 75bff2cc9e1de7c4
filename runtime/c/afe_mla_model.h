/* What the parts of the model share. A program needs only afe_mla.h.
 *
 * The model carries each command out at once, and works out beside that when the hardware would: so it can keep a
 * clock, and refuse what only works because the host does one thing at a time. */
#ifndef AFE_MLA_MODEL_H
#define AFE_MLA_MODEL_H

#include <setjmp.h>
#include <stddef.h>

#include "afe_mla.h"

#define RANK AFE_MLA_RANK
#define TABLE_ENTRIES 256
#define LANES 16 /* Loops of this fixed length are vectorised even at -O2. */
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define EACH_ROW(box) EACH(i, (box)[0].count) EACH(j, (box)[1].count) EACH(k, (box)[2].count)
#define ROW(rows) ((rows).base + (rows).along[0][i] + (rows).along[1][j] + (rows).along[2][k])
#define ARRAY_QUEUE 0
#define WORK_PORTS 8

/* The depths of the pipelines of the generated RTL, in cycles. */
#define STEP_CYCLES 2         /* to end a step */
#define EMPTY_CYCLES 3        /* of a transfer of nothing */
#define FILL_CYCLES 3         /* before a fill's first beat */
#define COPY_CYCLES 5         /* before a transfer's first beat, beyond its source's latency */
#define FINISH_CYCLES 6       /* the same, if it post-processes */
#define ARRAY_CYCLES 8        /* of a run of the array, beyond its steps, its drain and its memories' latency */
#define TURN_CYCLES 3         /* between a drain and the next steps, if accumulators have one buffer */
#define STEPS_AHEAD 2         /* whose inputs the feeds can fetch while the array waits */
#define ADD_IN_PLACE_CYCLES 5 /* from reading a sum in a memory to reading it again */
#define MOST_TILES 8          /* in the ring that the accumulators hold */
#define VECTOR_CYCLES 6       /* of a run of the vector unit, beyond its instructions, a latency and the last store */
#define SLOW_CYCLES 4         /* of a division or a square root there */

typedef struct {
  void *data;
  size_t bytes;
} Block;

/* A part of a command: the cycles that it takes if nothing is in its way, and its beats on some ports meanwhile. */
typedef struct {
  double cycles, beats[WORK_PORTS];
  int8_t ports[WORK_PORTS];
  int port_count;
  int64_t priority; /* of a transfer, lowest first: its bytes, or 0 before the step's first run of the array */
} Work;

/* The place in a queue after its first `entries`. */
typedef struct {
  int queue;
  int64_t entries;
} Position;

/* A queue's next command comes after the first `done[q]` commands of each queue q. */
typedef struct {
  uint32_t done[AFE_MLA_QUEUES];
  Block entries;                   /* the work and the waits that the clock has yet to run */
  int64_t dropped, retired, added; /* counts of entries; those that are dropped are no longer in the block */
  double busy_from, busy_until;    /* its latest stretch of work, of which a watcher has yet to be told */
} Queue;

typedef struct {
  uint32_t done[AFE_MLA_QUEUES];
  Position position;
} Event;

/* Some elements of a tile, as `count` runs of consecutive bytes. */
typedef struct {
  int64_t bytes;
  double count;
  int has_gap;
} Runs;

typedef struct {
  int port;
  double beats;
} Access;

/* A box of a tile, as rows: the first three axes pick a row, and the last two make it up. */
typedef struct {
  uint8_t *base;
  afe_mla_type type;
  int64_t *along[3], *row, width;
  int is_dense;
} Rows;

/* A tile that a chain of post-processing reads. */
typedef struct {
  const afe_mla_tile *tile;
  int is_table;
} Extra;

struct afe_mla {
  afe_mla_chip chip;
  uint8_t *memories[AFE_MLA_MEMORIES];
  Queue queues[AFE_MLA_QUEUES];
  Event events[AFE_MLA_EVENTS];
  Block uses, accumulators, temporaries[256];
  int64_t use_count, temporary_count, step, drain;
  int64_t queue_count, issued_at; /* of this step so far */
  afe_mla_counts counts;
  int has_failed;
  jmp_buf refusal;
};

/* Starts a command, and is where a refusal lands. */
#define COMMAND(mla)                                      \
  if (!(mla) || (mla)->has_failed) return;                \
  if (setjmp((mla)->refusal)) return;                     \
  (mla)->temporary_count = 0

static inline int64_t size_of(afe_mla_type type) {
  if (type == AFE_MLA_INT8 || type == AFE_MLA_UINT8) return 1;
  return type == AFE_MLA_INT16 || type == AFE_MLA_UINT16 ? 2 : 4;
}

/* Most of these quotients are trivial, and with small tiles real divisions would be much of the model's time. */
static inline int64_t divide_up(int64_t a, int64_t b) {
  if (a == 0 || b == 1) return a;
  return a <= b ? 1 : (a + b - 1) / b;
}

static inline float as_float(int32_t bits) { return (union { int32_t bits; float number; }){bits}.number; }
static inline int32_t as_bits(float number) { return (union { float number; int32_t bits; }){number}.bits; }

static inline int64_t last_of(afe_mla_range range) { return range.first + (range.count - 1) * range.step; }

static inline int64_t volume(const afe_mla_range *box) {
  return box[0].count * box[1].count * box[2].count * box[3].count * box[4].count;
}

static inline int is_repeated(const afe_mla_tile *tile, int axis) {
  return tile->box[axis].count == 1 && !tile->strides[axis];
}

/* afe_mla.c */

/* Record why the program failed, and leave the current command. */
__attribute__((noreturn, format(printf, 2, 3)))
void afe_sim_refuse(afe_mla *mla, const char *format, ...);

/* A block's data, with room for at least `bytes`. */
void *afe_sim_grown(afe_mla *mla, Block *block, size_t bytes);

/* Memory for the rest of this command. */
void *afe_sim_temporary(afe_mla *mla, int64_t count, size_t size);

/* afe_mla_clock.c */

/* Start a queue's next command, which the host takes some cycles to issue. */
void afe_sim_issue(afe_mla *mla, int queue, int64_t cycles);

/* Add beats on a port to some work, which then lasts at least as long as that port is busy. */
void afe_sim_demand(afe_mla *mla, Work *work, int port, double beats);

/* Leave the next part of a queue's current command to the clock. */
void afe_sim_work(afe_mla *mla, int queue, Work work);

/* Run all that is left, and return the step's cycles. */
int64_t afe_sim_end_step(afe_mla *mla);

/* afe_mla_beats.c */

/* The port that serves a role in one direction. */
int afe_sim_port(afe_mla *mla, int memory, afe_mla_role role, afe_mla_direction way);

int64_t afe_sim_latency(const afe_mla *mla, int memory);

/* Runs start as one element, and grow by an axis at a time, the innermost first. A step skips elements of a tile. */
Runs afe_sim_runs_of(const afe_mla_tile *tile);
void afe_sim_add_axis(Runs *runs, int64_t count, int64_t stride);
void afe_sim_add_tile_axis(Runs *runs, const afe_mla_tile *tile, int axis, int64_t count, int64_t step);
Runs afe_sim_box_runs(const afe_mla_tile *tile, const int64_t *counts);

/* The beats of some runs on a tile's port: for the array, and for DMA, which moves them in bursts. */
Access afe_sim_access(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way, Runs runs);
Access afe_sim_dma_access(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way, Runs runs);

/* afe_mla_array.c */

/* How many times each step is repeated, as its inputs are wider than a multiplier's. `tiles` go by role. */
int64_t afe_sim_passes(const afe_mla *mla, const afe_mla_tile *const *tiles);

/* The cycles in which the array's pipeline fills and empties, for each command. */
int64_t afe_sim_array_setup(const afe_mla *mla, const afe_mla_layer *layer);

/* afe_mla_columns.c, afe_mla_feeds.c */

/* Leave the work of a run of the array to the clock: of an array of columns, or of one that is freely wired. */
void afe_sim_time_columns(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops,
                          const afe_mla_tile *const *tiles, const afe_mla_post *post);
void afe_sim_time_feeds(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops,
                        const afe_mla_tile *const *tiles, const afe_mla_post *post);

/* The work of sending some vectors of sums through a chain. Each reads `sums`, and ends with `write`. Operands that are
 * the same for every pixel are read only `channel_vectors` times. */
Work afe_sim_drain(afe_mla *mla, const afe_mla_post *post, const int64_t *vector, double vectors,
                   double channel_vectors, Access sums, Access write);

/* afe_mla_tiles.c */

/* The offset of an index along one axis, which the tile must hold; or a table of those of a range. */
int64_t afe_sim_locate(afe_mla *mla, const afe_mla_tile *tile, int axis, int64_t index);
int64_t *afe_sim_offsets(afe_mla *mla, const afe_mla_tile *tile, int axis, afe_mla_range range);

/* A box of a tile, if this queue's current command may touch it. Bare rows have no tables for the first three axes. */
Rows afe_sim_rows_of(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes);
Rows afe_sim_bare_rows(afe_mla *mla, int queue, const afe_mla_tile *tile, const afe_mla_range *box, int writes);

/* Between memory and dense int32 values: one row, or a whole box. A float travels as its bits. */
void afe_sim_load(int32_t *restrict values, const Rows *rows, const uint8_t *from);
void afe_sim_store(const int32_t *values, const Rows *rows, uint8_t *to);
void afe_sim_load_box(int32_t *values, Rows rows, const afe_mla_range *box);
void afe_sim_store_box(const int32_t *values, Rows rows, const afe_mla_range *box);

/* afe_mla_post.c */

/* Run a chain in place, on the dense values of a box. */
void afe_sim_process(afe_mla *mla, int queue, const afe_mla_post *post, const afe_mla_range *box, int32_t *values);

/* The tiles that a chain reads, each once, and then an entry with none. */
const Extra *afe_sim_extras(afe_mla *mla, const afe_mla_post *post);

#endif
