/* Everything that an MLA stage's program needs from the accelerator. To run on real silicon, implement the functions
 * of this header in place of afe_mla*.c, which are a model on the host. docs/mla.md has the programming model.
 *
 * The program only issues commands, and never waits until a step ends. Each queue runs its commands in order, and
 * events order one queue after another. A function copies what its arguments point to. */
#ifndef AFE_MLA_H
#define AFE_MLA_H

#include <stdint.h>

#define AFE_MLA_RANK 5
#define AFE_MLA_MEMORIES 16
#define AFE_MLA_PORTS 64
#define AFE_MLA_QUEUES 32 /* queue 0 is the array, and the others are DMA channels */
#define AFE_MLA_VECTOR_QUEUE (AFE_MLA_QUEUES - 1) /* except for this one, if there is a vector unit */
#define AFE_MLA_EVENTS 64
#define AFE_MLA_INPUTS 8 /* the most that a routine of the vector unit has */
#define AFE_MLA_REGISTERS 16
#define AFE_MLA_INSTRUCTIONS 64

typedef struct afe_mla afe_mla;

typedef enum {
  AFE_MLA_INT8, AFE_MLA_UINT8, AFE_MLA_INT16, AFE_MLA_UINT16, AFE_MLA_INT32, AFE_MLA_FLOAT32
} afe_mla_type;
typedef enum { AFE_MLA_I1, AFE_MLA_I2, AFE_MLA_O, AFE_MLA_EXTRA } afe_mla_role;
typedef enum { AFE_MLA_TO_LOWER, AFE_MLA_FROM_HIGHER, AFE_MLA_FROM_LOWER, AFE_MLA_TO_HIGHER } afe_mla_direction;
typedef enum { AFE_MLA_ADD, AFE_MLA_MAX, AFE_MLA_MIN } afe_mla_combine;
enum { AFE_MLA_B, AFE_MLA_OY, AFE_MLA_OX, AFE_MLA_G, AFE_MLA_K, AFE_MLA_FY, AFE_MLA_FX, AFE_MLA_C, AFE_MLA_LOOPS };

/* The hardware that the program was compiled for. Memories are numbered from the lowest, and the last is the host's. */
typedef struct {
  int memories;
  int64_t bytes[AFE_MLA_MEMORIES];
  int64_t bandwidths[AFE_MLA_PORTS];    /* bits a cycle */
  int8_t ports[AFE_MLA_MEMORIES * 4 * 4]; /* by memory, role and direction; -1 where there is none */
  /* The rest decide times, and no result. They are the target's fields, and 0 where one does not apply. */
  int64_t dma_issue_cycles, matmul_issue_cycles, conv_issue_cycles, start_cycles;
  int64_t latencies[AFE_MLA_MEMORIES];
  int64_t bursts[AFE_MLA_MEMORIES]; /* bits */
  int64_t read_burst_cycles[AFE_MLA_MEMORIES], write_burst_cycles[AFE_MLA_MEMORIES];
  int64_t parts_rows[AFE_MLA_MEMORIES]; /* whether each row, the last two axes of a box, is a run of its own */
  int64_t operand_bits[2]; /* of a multiplier, by role */
  int64_t columns;         /* 0 if the array is freely wired */
  int64_t preloaded_role, preload_cycles, hides_preload, instruction_pixels, instruction_cycles;
} afe_mla_chip;

/* The indices first, first + step, ..., `count` in all. */
typedef struct {
  int64_t first, count, step;
} afe_mla_range;

/* A box of a tensor, and where it lies. Along an axis, the box's i-th element is i * stride bytes from `address`;
 * or, if the axis has a block, (i / block) * jump + (i % block) * stride. Nothing is aligned. */
typedef struct {
  int memory;
  void *host; /* in the host's memory: the buffer in which `address` counts, and its size */
  int64_t host_bytes;
  int64_t address;
  afe_mla_type type;
  afe_mla_role role;
  int home; /* the whole operand, which lies here throughout the step */
  afe_mla_range box[AFE_MLA_RANK];
  int64_t strides[AFE_MLA_RANK], blocks[AFE_MLA_RANK], jumps[AFE_MLA_RANK];
} afe_mla_tile;

/* An operand of post-processing: the value so far, a number, or a tile along the output's axes.
 * An axis of the tile with one element and stride 0 is repeated. */
typedef struct {
  int is_running;
  const afe_mla_tile *tile;
  double number;
} afe_mla_source;

/* Post-processing, as a chain that starts with the sums themselves, which have no `before`.
 * With a table, a link gives table[the value's low byte]. Otherwise its sources are (x, bias, multiplier) triples and
 * perhaps an offset, and it gives
 *   round(clamp(sum of (x + bias) * multiplier + offset, low - zero, high - zero)) + zero.
 * The bias is added in int32; each product and sum is rounded to float32, in order; ties round to even. */
typedef struct afe_mla_post {
  const struct afe_mla_post *before;
  const afe_mla_tile *table; /* along its last axis */
  int count;
  const afe_mla_source *sources;
  int32_t zero, low, high;
} afe_mla_post;

/* How one memory supplies an operand to what lies below it inside the array: a register, or the multipliers. */
typedef struct {
  int memory;
  afe_mla_role role;
  int buffers;                  /* below it: with 2, the next tile moves while this one is in use */
  int64_t spans[AFE_MLA_LOOPS]; /* of the tile that moves at a time, over the whole array */
  int64_t lanes[AFE_MLA_LOOPS]; /* of one step of the array, that one instance of the memory serves */
} afe_mla_feed;

/* O[B, OY, OX, G, K] = combine over FY, FX, C of I[B, y, x, G, C] * W[FY, FX, C, G, K], where
 * y = OY * strides[0] + FY * dilations[0] - padding[0], and x likewise. Outside `lengths`, I counts as `fill`. */
typedef struct {
  afe_mla_combine combine;
  int32_t fill;
  int64_t sizes[AFE_MLA_LOOPS];
  int64_t unrolls[AFE_MLA_LOOPS]; /* what one step of the array covers */
  int64_t strides[2], dilations[2], padding[2], lengths[2];
  /* These decide the array's time, and no result. Each operand's feeds are together, lowest first; NULL ends them. */
  const afe_mla_feed *feeds[3 * AFE_MLA_MEMORIES + 1];
  int64_t drain; /* the cycles that a systolic array takes to empty */
  int in_columns; /* whether the mapping is one for an array of columns */
} afe_mla_layer;

/* The instructions of the vector unit. Each lane's registers hold float32, and each step is rounded to nearest, with
 * ties to even. With the sources a, b and c, and clamp(x, low, high) = min(max(x, low), high): */
typedef enum {
  AFE_MLA_OP_LOAD,    /* the element of `input`, as a float */
  AFE_MLA_OP_STORE,   /* clamp(a, b, c) goes to the output, rounded if that holds integers */
  AFE_MLA_OP_MAD,     /* a * b + c, rounded twice */
  AFE_MLA_OP_MAX,     /* a > b ? a : b */
  AFE_MLA_OP_MIN,     /* a < b ? a : b */
  AFE_MLA_OP_PICK,    /* a < 0 ? b : c */
  AFE_MLA_OP_DIV,     /* a / b */
  AFE_MLA_OP_SQRT,    /* of a */
  AFE_MLA_OP_EXP2,    /* with 65536 n + f = round(65536 clamp(a, -127, 127)), the float with the exponent n and the
                       * mantissa ((((2564 f >> 16) + 7416) f >> 16) + 22788) f >> 8 */
  AFE_MLA_OP_ROW_SUM, /* the exact sum, over the row, of round(clamp(a * b, -2^30, 2^30)) */
  AFE_MLA_OP_ROW_MAX  /* 0 + the greatest of -FLT_MAX and those of the row's a that are numbers */
} afe_mla_opcode;

/* A register, or a number. */
typedef struct {
  int is_register, index;
  float number;
} afe_mla_value;

/* Neighbours with the same `pass` run together: once for a row if that is even, and else for each vector of the row.
 * A reduction ends its pass, and a store the routine. */
typedef struct {
  afe_mla_opcode opcode;
  int pass, target, input;
  afe_mla_value sources[3];
} afe_mla_instruction;

typedef struct {
  const afe_mla_instruction *instructions;
  int count, inputs;
  int64_t unrolls[AFE_MLA_RANK]; /* what one vector covers */
} afe_mla_routine;

/* Returns NULL if the hardware is not available. */
afe_mla *afe_mla_open(const afe_mla_chip *chip);

/* Returns 0, or 1 if a command was refused. The commands after that one do nothing. */
int afe_mla_close(afe_mla *mla);

/* Copy the box of the tile in the lower memory (of the target, within one memory), which the other tile must hold.
 * With `post`, the source holds int32 sums, and they are post-processed on the way. Within one memory, the target
 * may overlap the source if it lies whole rows lower. */
void afe_mla_dma(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                 const afe_mla_post *post);

/* Set every element of a tile of integers. */
void afe_mla_fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value);

/* Run the array over a box of the layer's loops, on queue 0. A pool has no weights. Sums start afresh if FY, FX and C
 * all start at 0. Without `post`, they are kept in `output`. With it they stay in the array, until a box in which
 * FY, FX and C all reach their ends post-processes them into `output`. */
void afe_mla_mac(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range loops[AFE_MLA_LOOPS],
                 const afe_mla_tile *output, const afe_mla_tile *image, const afe_mla_tile *weights,
                 const afe_mla_post *post);

/* Run the vector unit over a box of B, OY, OX, G and K, on its own queue. Rows lie along G, and K has one index.
 * An axis of an extra input with one element and stride 0 is repeated. A store in an even pass writes one element. */
void afe_mla_vector(afe_mla *mla, const afe_mla_routine *routine, const afe_mla_range box[AFE_MLA_RANK],
                    const afe_mla_tile *output, const afe_mla_tile *const *inputs);

/* The event now stands for everything issued to this queue so far. */
void afe_mla_signal(afe_mla *mla, int queue, int64_t event);

/* The queue's later commands wait for what the event now stands for, which at the start of a step is nothing. */
void afe_mla_wait(afe_mla *mla, int queue, int64_t event);

/* End a step, which is a layer, a copy or a stack of them: wait for all queues. */
void afe_mla_finish(afe_mla *mla);

/* `length` indices from `first`, cut short at `size`. */
static inline afe_mla_range afe_mla_cut(int64_t first, int64_t length, int64_t size) {
  return (afe_mla_range){first, size - first < length ? size - first : length, 1};
}

/* Every `step`th input from the first to the last that some outputs see through some taps, less the padding. */
static inline afe_mla_range afe_mla_window(afe_mla_range outputs, afe_mla_range taps, int64_t stride, int64_t dilation,
                                           int64_t padding, int64_t step, int64_t size) {
  int64_t first = stride * outputs.first + dilation * taps.first - padding;
  int64_t last = first + stride * (outputs.count - 1) + dilation * (taps.count - 1);
  if (first < 0) first = (first % step + step) % step;
  if (last >= size) last = size - 1;
  return (afe_mla_range){first, last < first ? 0 : (last - first) / step + 1, step};
}

/* Only `afe run` needs the rest. */

typedef struct {
  int64_t cycles, array_steps;
  int64_t bytes[AFE_MLA_MEMORIES][AFE_MLA_MEMORIES]; /* that DMA moved, from one memory to another */
} afe_mla_counts;

/* Have this thread's next `steps` steps write their counts, one after another. */
void afe_mla_record(afe_mla_counts *counts, int64_t steps);

/* Have this thread's steps tell of each stretch in which a queue is at work, in cycles from the step's start. Steps
 * count from this call. NULL ends it. */
typedef void afe_mla_watcher(int64_t step, int queue, double start, double end);
void afe_mla_watch(afe_mla_watcher *watcher);

/* Why this thread's last program failed, or "". Asking clears it. */
const char *afe_mla_fault(void);

#endif
