/* What the parts of the driver share. The commands are those of afe_defs.sv, which describes their fields. */
#ifndef AFE_MLA_DRIVER_H
#define AFE_MLA_DRIVER_H

#include "afe_mla.h"
#include "afe_mla_platform.h"
#include "afe_mla_target.h"

#define EACH(i, count) for (int i = 0; i < (count); i++)

enum { OUTPUT_LOOPS = AFE_MLA_RANK, LOOPS = AFE_MLA_LOOPS, LOOP_PART = LOOPS, ALL_LOOPS };
enum { LOADS = 13, OPS = 10, ITEMS = LOADS + OPS, LEVELS = 20 };
enum { QUEUE_ARRAY, QUEUE_POST, FIRST_CHANNEL, QUEUE_VECTOR = FIRST_CHANNEL + CHANNELS };
enum { NUMBER, RUNNING, LOADED };

typedef struct {
  int64_t port, base, run, counts[LOOPS], strides[LOOPS];
} Pattern;

typedef struct {
  int64_t port, base, run, walked, size, is_signed, strides[LOOPS], places[LOOPS];
} Stream;

typedef struct {
  int64_t is_fill, value;
  Pattern source, target;
} Copy;

typedef struct {
  int64_t origin, number;
} Source;

typedef struct {
  int64_t is_first, is_offset, is_last;
  Source x, bias, factor;
  int64_t low, high, zero;
} Op;

typedef struct {
  int64_t combine, unrolls[LOOPS], spans[OUTPUT_LOOPS], stops[OUTPUT_LOOPS], slot_strides[OUTPUT_LOOPS];
  Stream target;
  int64_t items[ITEMS], each_vector, each_channel, tables;
  Stream loads[LOADS];
  Op ops[OPS];
} Drain;

typedef struct {
  int64_t levels, first[ALL_LOOPS], stop[ALL_LOOPS], loops[LEVELS], spans[LEVELS], extents[LEVELS];
} Nest;

typedef struct {
  int64_t stride, dilation, padding, length;
} Window;

typedef struct {
  Nest nest;
  Window y, x;
  int64_t fill, has_weights;
  Stream image, weights;
  int64_t image_levels, weight_levels, tile_levels, tile_first[ALL_LOOPS], ends_tile;
  int64_t slot_strides[LEVELS], first_slot, tile_slots, tiles;
  Drain drain;
} Mac;

typedef struct {
  int64_t is_register, number;
} Value;

typedef struct {
  int64_t opcode, target, load, is_float, repeats, ends_pass;
  Value sources[3];
} Instruction;

typedef struct {
  int64_t unrolls[LOOPS], stops[OUTPUT_LOOPS];
  Stream target, loads[AFE_MLA_INPUTS];
  Instruction instructions[AFE_MLA_INSTRUCTIONS];
} Vector;

/* How many commands of each of the hardware's queues must have ended. */
typedef struct {
  uint32_t ended[QUEUES];
} Milestone;

/* Where a command goes. Its rank is the bytes that it writes, so that a port serves the smallest transfer first. */
typedef struct {
  int queue, unit;
  afe_mla_work work;
  int64_t rank;
} Route;

struct afe_mla {
  afe_mla_chip chip;
  Milestone issued, queues[AFE_MLA_QUEUES], events[AFE_MLA_EVENTS];
  int step, has_failed;
  int has_computed; /* in this step, on the array or the vector unit */
};

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline int64_t size_of(afe_mla_type type) {
  if (type == AFE_MLA_INT8 || type == AFE_MLA_UINT8) return 1;
  return type == AFE_MLA_INT16 || type == AFE_MLA_UINT16 ? 2 : 4;
}

static inline uint32_t bits_of(double number) { return (union { float number; uint32_t bits; }){(float)number}.bits; }

/* Whether steps of `lanes` from `first` each take one block of an axis, whose elements are the tile's innermost. */
static inline int steps_by_planes(const afe_mla_tile *tile, int axis, int64_t lanes, int64_t first) {
  int64_t block = tile->blocks[axis];
  int is_innermost = axis >= AFE_MLA_RANK - 2;
  int64_t inside = axis == AFE_MLA_RANK - 2 ? tile->box[axis + 1].count : 1;
  return block && block == lanes && is_innermost && tile->strides[axis] == inside * size_of(tile->type) &&
         first % block == 0 && tile->jumps[axis] % block == 0;
}

/* Whether a tile has blocks other than planes that steps go through. `lanes` and `first` go by its axes. */
static inline int is_beyond_reach(const afe_mla_tile *tile, const int64_t *lanes, const int64_t *first) {
  EACH(axis, AFE_MLA_RANK) {
    int has_blocks = tile && tile->blocks[axis] && tile->box[axis].count > tile->blocks[axis];
    if (has_blocks && axis == AFE_MLA_RANK - 2 && lanes[axis + 1] != tile->box[axis + 1].count) return 1;
    if (has_blocks && !steps_by_planes(tile, (int)axis, lanes[axis], first[axis])) return 1;
  }
  return 0;
}

/* afe_mla_queues.c */

/* Report the first reason for which the program fails. No more commands are issued. */
void afe_driver_refuse(afe_mla *mla, const char *reason);

/* Issue a packed command of one of the program's queues to one of the hardware's. */
void afe_driver_issue(afe_mla *mla, Route route, const uint32_t *body, int words);

/* afe_mla_packing.c */

void afe_driver_issue_copy(afe_mla *mla, int queue, int64_t bytes, const Copy *copy);
void afe_driver_issue_post(afe_mla *mla, int queue, int64_t bytes, const Drain *drain);
void afe_driver_issue_mac(afe_mla *mla, afe_mla_work work, const Mac *mac);
void afe_driver_issue_vector(afe_mla *mla, const Vector *vector);

/* afe_mla_operands.c */

/* The hardware's port for a tile's traffic in one direction. */
int afe_driver_port(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way);

/* The address of the element at some indices. They may lie outside the tile, as padding does. */
int64_t afe_driver_address(const afe_mla_tile *tile, const int64_t indices[AFE_MLA_RANK]);

/* The width of the port through which the array reads a tile. */
int64_t afe_driver_beat_bytes(const afe_mla *mla, const afe_mla_tile *tile);

/* Complete a stream that has its strides, and as its base the address at the indices `first`. `order` lists the loops
 * from that with the least stride. With `beat_bytes`, a run also takes in elements that overlap, and passes over a gap
 * if that saves a beat of this width. */
void afe_driver_lay_out(Stream *stream, afe_mla_type type, const int order[LOOPS], const int64_t *unrolls,
                        const int64_t *first, int64_t beat_bytes);

/* Have a stream that is laid out follow a tile's planes along an axis, if it has any and a loop steps through them. */
void afe_driver_step_by_planes(Stream *stream, const afe_mla_tile *tile, int axis, int loop, const int64_t *unrolls,
                               const int64_t *first);

/* A tile along the output's axes. Its element at `corner` has the indices `first`. */
Stream afe_driver_stream(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way, const int64_t *unrolls,
                         const int64_t *first, const int64_t *corner);

/* Give a drain that has its unrolls and spans its target and its items. Its indices `first` are the tiles' `corner`. */
void afe_driver_program(afe_mla *mla, Drain *drain, const int64_t *first, const int64_t *corner,
                        const afe_mla_tile *target, const afe_mla_tile *sums, afe_mla_direction sums_way,
                        const afe_mla_post *post);

/* afe_mla_planes.c */

/* Whether each step of a layer writes several whole planes of its output. */
int afe_driver_spans_planes(const afe_mla_layer *layer, const afe_mla_tile *output);

/* As afe_mla_mac, for such a layer. */
void afe_driver_mac_in_groups(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range loops[AFE_MLA_LOOPS],
                              const afe_mla_tile *output, const afe_mla_tile *image, const afe_mla_tile *weights,
                              const afe_mla_post *post);

#endif
