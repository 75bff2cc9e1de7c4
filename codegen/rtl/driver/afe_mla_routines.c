/* Runs of the vector unit. */
#include "afe_mla_driver.h"

static Value value_of(afe_mla_value source) {
  return (Value){source.is_register, source.is_register ? (uint32_t)source.index : bits_of(source.number)};
}

void afe_mla_vector(afe_mla *mla, const afe_mla_routine *routine, const afe_mla_range box[AFE_MLA_RANK],
                    const afe_mla_tile *output, const afe_mla_tile *const *inputs) {
  if (!mla || mla->has_failed) return;
  static const int64_t zeros[LOOPS];
  int64_t corner[AFE_MLA_RANK], lanes = 1;
  Vector vector = {0};
  EACH(loop, LOOPS) lanes *= vector.unrolls[loop] = loop < OUTPUT_LOOPS ? routine->unrolls[loop] : 1;
  if (lanes > VECTOR_LANES) afe_driver_refuse(mla, "the program was compiled for a vector unit with more lanes");
  EACH(axis, AFE_MLA_RANK) corner[axis] = box[axis].first, vector.stops[axis] = box[axis].count;

  int is_blocked = is_beyond_reach(output, vector.unrolls, corner);
  vector.target = afe_driver_stream(mla, output, AFE_MLA_FROM_LOWER, vector.unrolls, zeros, corner);
  EACH(input, routine->inputs) {
    is_blocked |= is_beyond_reach(inputs[input], vector.unrolls, corner);
    vector.loads[input] = afe_driver_stream(mla, inputs[input], AFE_MLA_TO_LOWER, vector.unrolls, zeros, corner);
  }
  if (is_blocked) afe_driver_refuse(mla, "the vector unit would have to read or write a tensor in blocks");

  EACH(step, routine->count) {
    const afe_mla_instruction *given = &routine->instructions[step];
    const afe_mla_tile *tile = given->opcode == AFE_MLA_OP_LOAD ? inputs[given->input] : output;
    vector.instructions[step] = (Instruction){
        .opcode = given->opcode,
        .target = given->target,
        .load = given->input,
        .is_float = tile->type == AFE_MLA_FLOAT32,
        .repeats = given->pass % 2,
        .ends_pass = step + 1 == routine->count || given[1].pass != given->pass,
        .sources = {value_of(given->sources[0]), value_of(given->sources[1]), value_of(given->sources[2])},
    };
  }
  afe_driver_issue_vector(mla, &vector);
}
