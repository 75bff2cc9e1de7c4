/* Tiles as the hardware addresses them, and chains of post-processing as the items of a drain. */
#include "afe_mla_driver.h"

#include <stddef.h>

enum { TABLE_ENTRIES = 256, SUMS_LOAD = 0 };

static const int output_order[LOOPS] = {AFE_MLA_K, AFE_MLA_G,  AFE_MLA_OX, AFE_MLA_OY,
                                        AFE_MLA_B, AFE_MLA_FY, AFE_MLA_FX, AFE_MLA_C};

static int chip_port(const afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way) {
  enum { ROLES = AFE_MLA_EXTRA + 1, DIRECTIONS = AFE_MLA_TO_HIGHER + 1 };
  return mla->chip.ports[(tile->memory * ROLES + (int)tile->role) * DIRECTIONS + (int)way];
}

int afe_driver_port(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way) {
  static const int hardware_ports[] = HARDWARE_PORTS;
  int port = chip_port(mla, tile, way);
  if (port >= 0 && hardware_ports[port] >= 0) return hardware_ports[port];
  afe_driver_refuse(mla, "a memory has no port for a transfer");
  return 0;
}

int64_t afe_driver_beat_bytes(const afe_mla *mla, const afe_mla_tile *tile) {
  int port = chip_port(mla, tile, AFE_MLA_TO_LOWER);
  return port < 0 ? 0 : mla->chip.bandwidths[port] / 8;
}

int64_t afe_driver_address(const afe_mla_tile *tile, const int64_t indices[AFE_MLA_RANK]) {
  int64_t address = tile->address;
  if (tile->host) address += afe_platform_map(tile->host, tile->host_bytes);
  EACH(axis, AFE_MLA_RANK) {
    int64_t i = (indices[axis] - tile->box[axis].first) / tile->box[axis].step, block = tile->blocks[axis];
    address += block ? i / block * tile->jumps[axis] + i % block * tile->strides[axis] : i * tile->strides[axis];
  }
  return address;
}

static int joins_run(int64_t run, int64_t count, int64_t stride, int64_t beat_bytes) {
  if (!beat_bytes || stride < 0) return stride == run;
  return stride <= run || divide_up(run + (count - 1) * stride, beat_bytes) < count * divide_up(run, beat_bytes);
}

void afe_driver_lay_out(Stream *stream, afe_mla_type type, const int order[LOOPS], const int64_t *unrolls,
                        const int64_t *first, int64_t beat_bytes) {
  int64_t bytes = stream->run = stream->size = size_of(type);
  stream->is_signed = type == AFE_MLA_INT8 || type == AFE_MLA_INT16 || type == AFE_MLA_INT32;
  EACH(position, LOOPS) {
    int loop = order[position];
    int64_t count = unrolls[loop], stride = stream->strides[loop];
    stream->base -= first[loop] * stride;
    if (count == 1 || !stride) continue;
    if (!stream->walked && joins_run(bytes, count, stride, beat_bytes)) {
      stream->places[loop] = stride;
      bytes = stream->run += (count - 1) * stride;
    } else {
      stream->places[loop] = bytes;
      stream->walked |= 1 << loop;
      bytes *= count;
    }
  }
}

void afe_driver_step_by_planes(Stream *stream, const afe_mla_tile *tile, int axis, int loop, const int64_t *unrolls,
                               const int64_t *first) {
  if (!steps_by_planes(tile, axis, unrolls[loop], first[loop]) || stream->walked >> loop & 1) return;
  /* A step's lanes are one run, so the stride only tells where a step starts, which is at the start of a plane. */
  int64_t stride = tile->jumps[axis] / tile->blocks[axis];
  stream->base += first[loop] * (stream->strides[loop] - stride);
  stream->strides[loop] = stride;
}

Stream afe_driver_stream(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way, const int64_t *unrolls,
                         const int64_t *first, const int64_t *corner) {
  Stream stream = {.port = afe_driver_port(mla, tile, way), .base = afe_driver_address(tile, corner)};
  EACH(axis, AFE_MLA_RANK) stream.strides[axis] = tile->strides[axis];
  afe_driver_lay_out(&stream, tile->type, output_order, unrolls, first, 0);
  for (int axis = AFE_MLA_G; axis <= AFE_MLA_K; axis++)
    afe_driver_step_by_planes(&stream, tile, axis, axis, unrolls, first);
  return stream;
}

/* A drain that is being given its items. */
typedef struct {
  afe_mla *mla;
  Drain *drain;
  const int64_t *first, *corner;
  const afe_mla_tile *loaded[LOADS];
  int loads, ops, items;
} Program;

static Stream stream_of(const Program *program, const afe_mla_tile *tile, afe_mla_direction way) {
  return afe_driver_stream(program->mla, tile, way, program->drain->unrolls, program->first, program->corner);
}

static int is_full(Program *program, int count, int room) {
  if (count == room) afe_driver_refuse(program->mla, "post-processing has over 12 tensors or 10 terms and offsets");
  return count == room;
}

static void add_item(Program *program, int entry, int64_t *mask) {
  *mask |= 1 << program->items;
  program->drain->items[program->items++] = entry;
}

static int add_load(Program *program, Stream stream, int64_t *mask) {
  if (is_full(program, program->loads, LOADS)) return 0;
  program->drain->loads[program->loads] = stream;
  add_item(program, program->loads, mask);
  return program->loads++;
}

static int load_of(Program *program, const afe_mla_tile *tile) {
  EACH(load, program->loads) if (program->loaded[load] == tile) return load;
  int varies_with_pixel = tile->strides[AFE_MLA_B] || tile->strides[AFE_MLA_OY] || tile->strides[AFE_MLA_OX];
  int64_t *mask = varies_with_pixel ? &program->drain->each_vector : &program->drain->each_channel;
  int load = add_load(program, stream_of(program, tile, AFE_MLA_TO_LOWER), mask);
  program->loaded[load] = tile;
  return load;
}

static Source source_of(Program *program, afe_mla_source source, int is_float) {
  if (source.is_running) return (Source){RUNNING, 0};
  if (source.tile) return (Source){LOADED, load_of(program, source.tile)};
  return (Source){NUMBER, is_float ? (int64_t)bits_of(source.number) : (int64_t)source.number};
}

static void add_requantize(Program *program, const afe_mla_post *post) {
  for (int at = 0; at < post->count; at += 3) {
    Op op = {.is_first = at == 0, .is_offset = at + 1 == post->count, .is_last = at + 3 >= post->count};
    if (!op.is_offset) {
      op.x = source_of(program, post->sources[at], 0);
      op.bias = source_of(program, post->sources[at + 1], 0);
    }
    op.factor = source_of(program, post->sources[op.is_offset ? at : at + 2], 1);
    op.low = bits_of((double)post->low - post->zero);
    op.high = bits_of((double)post->high - post->zero);
    op.zero = post->zero;
    if (is_full(program, program->ops, OPS)) return;
    program->drain->ops[program->ops] = op;
    add_item(program, LOADS + program->ops++, &program->drain->each_vector);
  }
}

static void add_lookup(Program *program, const afe_mla_tile *table) {
  static const int64_t zeros[LOOPS];
  Stream stream = {.port = afe_driver_port(program->mla, table, AFE_MLA_TO_LOWER)};
  stream.base = afe_driver_address(table, zeros);
  afe_driver_lay_out(&stream, table->type, output_order, program->drain->unrolls, zeros, 0);
  stream.run *= TABLE_ENTRIES;
  if (table->strides[AFE_MLA_RANK - 1] != stream.size) afe_driver_refuse(program->mla, "a table has gaps");
  program->drain->tables |= 1 << add_load(program, stream, &program->drain->each_vector);
}

static void add_chain(Program *program, const afe_mla_post *post) {
  if (!post || !post->before) return;
  add_chain(program, post->before);
  if (post->table) add_lookup(program, post->table);
  else add_requantize(program, post);
}

void afe_driver_program(afe_mla *mla, Drain *drain, const int64_t *first, const int64_t *corner,
                        const afe_mla_tile *target, const afe_mla_tile *sums, afe_mla_direction sums_way,
                        const afe_mla_post *post) {
  Program program = {mla, drain, first, corner, {NULL}, .loads = SUMS_LOAD + 1, .items = 1};
  drain->target = stream_of(&program, target, AFE_MLA_FROM_LOWER);
  if (sums) drain->loads[SUMS_LOAD] = stream_of(&program, sums, sums_way);
  add_chain(&program, post);
}
