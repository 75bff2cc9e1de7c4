/* Commands as bits. Fields are listed as in afe_defs.sv, where the first is the highest. */
#include "afe_mla_driver.h"

enum { INDEX_BITS = 24, WORD_BITS = 32, PORT_BITS = 6, ENTRY_BITS = 5, LEVEL_BITS = 5, MOST_FIELDS = 1024 };

typedef struct {
  afe_mla *mla;
  int count;
  uint32_t values[MOST_FIELDS];
  uint8_t widths[MOST_FIELDS];
} Fields;

/* A whole word is an address or a number, and wraps around. Anything narrower must fit. */
static void put(Fields *fields, int64_t value, int bits) {
  if (bits < WORD_BITS && (value < 0 || value >> bits))
    afe_driver_refuse(fields->mla, "a size is beyond the hardware's counters, which have 24 bits");
  fields->values[fields->count] = (uint32_t)value;
  fields->widths[fields->count++] = (uint8_t)bits;
}

static void put_all(Fields *fields, const int64_t *values, int count, int bits) {
  while (count--) put(fields, values[count], bits);
}

static void put_pattern(Fields *fields, const Pattern *pattern) {
  put(fields, pattern->port, PORT_BITS);
  put(fields, pattern->base, WORD_BITS);
  put(fields, pattern->run, WORD_BITS);
  put_all(fields, pattern->counts, LOOPS, INDEX_BITS);
  put_all(fields, pattern->strides, LOOPS, WORD_BITS);
}

static void put_stream(Fields *fields, const Stream *stream) {
  put(fields, stream->port, PORT_BITS);
  put(fields, stream->base, WORD_BITS);
  put(fields, stream->run, PLACE_BITS);
  put(fields, stream->walked, LOOPS);
  put(fields, stream->size, 3);
  put(fields, stream->is_signed, 1);
  put_all(fields, stream->strides, LOOPS, WORD_BITS);
  put_all(fields, stream->places, LOOPS, PLACE_BITS);
}

static void put_source(Fields *fields, Source source) {
  put(fields, source.origin, 2);
  put(fields, source.number, WORD_BITS);
}

static void put_op(Fields *fields, const Op *op) {
  put(fields, op->is_first, 1);
  put(fields, op->is_offset, 1);
  put(fields, op->is_last, 1);
  put_source(fields, op->x);
  put_source(fields, op->bias);
  put_source(fields, op->factor);
  put(fields, op->low, WORD_BITS);
  put(fields, op->high, WORD_BITS);
  put(fields, op->zero, WORD_BITS);
}

static void put_drain(Fields *fields, const Drain *drain) {
  put(fields, drain->combine, 2);
  put_all(fields, drain->unrolls, LOOPS, LANE_BITS);
  put_all(fields, drain->spans, OUTPUT_LOOPS, INDEX_BITS);
  put_all(fields, drain->stops, OUTPUT_LOOPS, INDEX_BITS);
  put_all(fields, drain->slot_strides, OUTPUT_LOOPS, SLOT_BITS);
  put_stream(fields, &drain->target);
  put_all(fields, drain->items, ITEMS, ENTRY_BITS);
  put(fields, drain->each_vector, ITEMS);
  put(fields, drain->each_channel, ITEMS);
  put(fields, drain->tables, LOADS);
  for (int load = LOADS; load--;) put_stream(fields, &drain->loads[load]);
  for (int op = OPS; op--;) put_op(fields, &drain->ops[op]);
}

static void put_nest(Fields *fields, const Nest *nest) {
  put(fields, nest->levels, LEVEL_BITS);
  put_all(fields, nest->first, ALL_LOOPS, INDEX_BITS);
  put_all(fields, nest->stop, ALL_LOOPS, INDEX_BITS);
  put_all(fields, nest->loops, LEVELS, 4);
  put_all(fields, nest->spans, LEVELS, INDEX_BITS);
  put_all(fields, nest->extents, LEVELS, INDEX_BITS);
}

static void put_window(Fields *fields, Window window) {
  put(fields, window.stride, INDEX_BITS);
  put(fields, window.dilation, INDEX_BITS);
  put(fields, window.padding, INDEX_BITS);
  put(fields, window.length, INDEX_BITS);
}

static void issue(Fields *fields, Route route) {
  uint32_t words[MOST_FIELDS];
  uint64_t pending = 0;
  int pending_bits = 0, count = 0;
  for (int field = fields->count; field--;) {
    pending |= (uint64_t)fields->values[field] << pending_bits;
    pending_bits += fields->widths[field];
    if (pending_bits >= WORD_BITS) words[count++] = (uint32_t)pending, pending >>= WORD_BITS, pending_bits -= WORD_BITS;
  }
  if (pending_bits) words[count++] = (uint32_t)pending;
  afe_driver_issue(fields->mla, route, words, count);
}

void afe_driver_issue_copy(afe_mla *mla, int queue, int64_t bytes, const Copy *copy) {
  Fields fields = {.mla = mla};
  put(&fields, copy->is_fill, 1);
  put(&fields, copy->value, WORD_BITS);
  put_pattern(&fields, &copy->source);
  put_pattern(&fields, &copy->target);
  int channel = (queue + CHANNELS - 1) % CHANNELS; /* The program's channels are its queues from 1 on. */
  issue(&fields, (Route){queue, FIRST_CHANNEL + channel, AFE_MLA_TRANSFER, bytes});
}

void afe_driver_issue_post(afe_mla *mla, int queue, int64_t bytes, const Drain *drain) {
  Fields fields = {.mla = mla};
  put_drain(&fields, drain);
  issue(&fields, (Route){queue, QUEUE_POST, AFE_MLA_TRANSFER, bytes});
}

void afe_driver_issue_mac(afe_mla *mla, afe_mla_work work, const Mac *mac) {
  Fields fields = {.mla = mla};
  put_nest(&fields, &mac->nest);
  put_window(&fields, mac->y);
  put_window(&fields, mac->x);
  put(&fields, mac->fill, WORD_BITS);
  put(&fields, mac->has_weights, 1);
  put_stream(&fields, &mac->image);
  put_stream(&fields, &mac->weights);
  put(&fields, mac->image_levels, LEVEL_BITS);
  put(&fields, mac->weight_levels, LEVEL_BITS);
  put(&fields, mac->tile_levels, LEVEL_BITS);
  put_all(&fields, mac->tile_first, ALL_LOOPS, INDEX_BITS);
  put(&fields, mac->ends_tile, 1);
  put_all(&fields, mac->slot_strides, LEVELS, SLOT_BITS);
  put(&fields, mac->first_slot, SLOT_BITS);
  put(&fields, mac->tile_slots, SLOT_BITS);
  put(&fields, mac->tiles, SLOT_BITS);
  put_drain(&fields, &mac->drain);
  issue(&fields, (Route){0, QUEUE_ARRAY, work, 0});
}

static void put_instruction(Fields *fields, const Instruction *instruction) {
  put(fields, instruction->opcode, 4);
  put(fields, instruction->target, 4);
  put(fields, instruction->load, 3);
  put(fields, instruction->is_float, 1);
  put(fields, instruction->repeats, 1);
  put(fields, instruction->ends_pass, 1);
  EACH(source, 3) {
    put(fields, instruction->sources[source].is_register, 1);
    put(fields, instruction->sources[source].number, WORD_BITS);
  }
}

void afe_driver_issue_vector(afe_mla *mla, const Vector *vector) {
  Fields fields = {.mla = mla};
  put_all(&fields, vector->unrolls, LOOPS, LANE_BITS);
  put_all(&fields, vector->stops, OUTPUT_LOOPS, INDEX_BITS);
  put_stream(&fields, &vector->target);
  for (int load = AFE_MLA_INPUTS; load--;) put_stream(&fields, &vector->loads[load]);
  for (int step = AFE_MLA_INSTRUCTIONS; step--;) put_instruction(&fields, &vector->instructions[step]);
  issue(&fields, (Route){AFE_MLA_VECTOR_QUEUE, QUEUE_VECTOR, AFE_MLA_MATMUL, 0});
}
