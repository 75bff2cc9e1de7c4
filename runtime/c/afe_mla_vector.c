/* The model's vector unit. It computes a whole row at a time, and takes the time of vectors. */
#include "afe_mla_model.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define ROW_AXIS AFE_MLA_G
#define LARGEST_TERM 0x1p30f

static float larger(float a, float b) { return a > b ? a : b; }
static float smaller(float a, float b) { return a < b ? a : b; }
static float clamped(float a, float low, float high) { return smaller(larger(a, low), high); }
static int32_t rounded(float a, float low, float high) { return (int32_t)rintf(clamped(a, low, high)); }

static float power_of_two(float a) {
  int32_t biased = rounded(a * 0x1p16f, -127 * 0x1p16f, 127 * 0x1p16f) + (127 << 16), fraction = biased & 0xffff;
  int32_t mantissa = ((((2564 * fraction >> 16) + 7416) * fraction >> 16) + 22788) * fraction >> 8;
  return as_float((biased >> 16) << 23 | mantissa);
}

/* Any instruction but a load or a store. The target may be one of the sources. */
static void compute(afe_mla *mla, afe_mla_opcode opcode, float *target, const float *a, const float *b, const float *c,
                    int64_t width) {
  int64_t total = 0;
  float greatest = -FLT_MAX;
  switch (opcode) {
    case AFE_MLA_OP_MAD: EACH(n, width) target[n] = a[n] * b[n] + c[n]; break;
    case AFE_MLA_OP_MAX: EACH(n, width) target[n] = larger(a[n], b[n]); break;
    case AFE_MLA_OP_MIN: EACH(n, width) target[n] = smaller(a[n], b[n]); break;
    case AFE_MLA_OP_PICK: EACH(n, width) target[n] = a[n] < 0 ? b[n] : c[n]; break;
    case AFE_MLA_OP_DIV: EACH(n, width) target[n] = a[n] / b[n]; break;
    case AFE_MLA_OP_SQRT: EACH(n, width) target[n] = sqrtf(a[n]); break;
    case AFE_MLA_OP_EXP2: EACH(n, width) target[n] = power_of_two(a[n]); break;
    case AFE_MLA_OP_ROW_SUM:
      EACH(n, width) total += rounded(a[n] * b[n], -LARGEST_TERM, LARGEST_TERM);
      EACH(n, width) target[n] = (float)total;
      break;
    case AFE_MLA_OP_ROW_MAX:
      EACH(n, width) greatest = larger(a[n], greatest);
      EACH(n, width) target[n] = greatest + 0.0f;
      break;
    default: afe_sim_refuse(mla, "the vector unit has no instruction %d", (int)opcode);
  }
}

/* For each instruction, its three sources along a row: in the registers, or as a row of one number. */
static const float **sources_of(afe_mla *mla, const afe_mla_routine *routine, const float *registers, int64_t width) {
  const float **sources = afe_sim_temporary(mla, 3 * routine->count, sizeof *sources);
  float *numbers = afe_sim_temporary(mla, 3 * routine->count * width, sizeof *numbers);
  EACH(at, 3 * routine->count) {
    afe_mla_value source = routine->instructions[at / 3].sources[at % 3];
    sources[at] = source.is_register ? registers + source.index * width : numbers + at * width;
    if (!source.is_register) EACH(n, width) numbers[at * width + n] = source.number;
  }
  return sources;
}

static void run_rows(afe_mla *mla, const afe_mla_routine *routine, const afe_mla_range *box, const afe_mla_tile *output,
                     const afe_mla_tile *const *inputs) {
  afe_mla_range stored[RANK];
  memcpy(stored, box, sizeof stored);
  if (routine->instructions[routine->count - 1].pass % 2 == 0) stored[ROW_AXIS] = output->box[ROW_AXIS];
  Rows read[AFE_MLA_INPUTS], written = afe_sim_rows_of(mla, AFE_MLA_VECTOR_QUEUE, output, stored, 1);
  EACH(input, routine->inputs) read[input] = afe_sim_rows_of(mla, AFE_MLA_VECTOR_QUEUE, inputs[input], box, 0);
  int64_t width = box[ROW_AXIS].count;
  if (written.width > width) afe_sim_refuse(mla, "a routine that stores once for a row needs a tile of one element");
  int32_t *bits = afe_sim_temporary(mla, width, sizeof *bits);
  float *registers = afe_sim_temporary(mla, AFE_MLA_REGISTERS * width, sizeof *registers);
  const float **sources = sources_of(mla, routine, registers, width);
  EACH_ROW(box) EACH(at, routine->count) {
    const afe_mla_instruction *instruction = &routine->instructions[at];
    const float *a = sources[3 * at], *b = sources[3 * at + 1], *c = sources[3 * at + 2];
    float *target = registers + instruction->target * width;
    if (instruction->opcode == AFE_MLA_OP_LOAD) {
      const Rows *rows = &read[instruction->input];
      afe_sim_load(bits, rows, ROW(*rows));
      EACH(n, width) target[n] = rows->type == AFE_MLA_FLOAT32 ? as_float(bits[n]) : (float)bits[n];
    } else if (instruction->opcode == AFE_MLA_OP_STORE) {
      if (output->type == AFE_MLA_FLOAT32) EACH(n, width) bits[n] = as_bits(clamped(a[n], b[n], c[n]));
      else EACH(n, width) bits[n] = rounded(a[n], b[n], c[n]);
      afe_sim_store(bits, &written, ROW(written));
    } else {
      compute(mla, instruction->opcode, target, a, b, c, width);
    }
  }
}

/* The beats of one vector. Lanes that have the same element share it. */
static Access access_vector(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way, const int64_t *unrolls) {
  Runs runs = afe_sim_runs_of(tile);
  for (int axis = RANK; axis--;)
    if (tile->strides[axis]) afe_sim_add_axis(&runs, unrolls[axis], tile->strides[axis]);
  return afe_sim_access(mla, tile, way, runs);
}

/* The lanes take an instruction, or a beat of a load, in each cycle. A store's beats overlap what follows it. */
static void time_rows(afe_mla *mla, const afe_mla_routine *routine, const afe_mla_range *box,
                      const afe_mla_tile *output, const afe_mla_tile *const *inputs) {
  double rows = 1, vectors = (double)divide_up(box[ROW_AXIS].count, routine->unrolls[ROW_AXIS]);
  EACH(axis, ROW_AXIS) rows *= (double)divide_up(box[axis].count, routine->unrolls[axis]);
  Access write = access_vector(mla, output, AFE_MLA_FROM_LOWER, routine->unrolls);
  int64_t latency = afe_sim_latency(mla, output->memory);
  Work work = {.priority = INT64_MAX};
  double cycles = 0, of_pass = 0;
  EACH(at, routine->count) {
    const afe_mla_instruction *instruction = &routine->instructions[at];
    double times = instruction->pass % 2 ? rows * vectors : rows;
    if (instruction->opcode == AFE_MLA_OP_LOAD) {
      const afe_mla_tile *tile = inputs[instruction->input];
      Access read = access_vector(mla, tile, AFE_MLA_TO_LOWER, routine->unrolls);
      afe_sim_demand(mla, &work, read.port, times * read.beats);
      if (afe_sim_latency(mla, tile->memory) > latency) latency = afe_sim_latency(mla, tile->memory);
      of_pass += read.beats;
    } else {
      of_pass += instruction->opcode == AFE_MLA_OP_DIV || instruction->opcode == AFE_MLA_OP_SQRT ? SLOW_CYCLES : 1;
    }
    if (instruction->opcode == AFE_MLA_OP_STORE) {
      afe_sim_demand(mla, &work, write.port, times * write.beats);
      of_pass = fmax(of_pass, write.beats);
    }
    if (at + 1 == routine->count || instruction[1].pass != instruction->pass) cycles += times * of_pass, of_pass = 0;
  }
  work.cycles = fmax(work.cycles, cycles);
  afe_sim_work(mla, AFE_MLA_VECTOR_QUEUE, work);
  afe_sim_work(mla, AFE_MLA_VECTOR_QUEUE, (Work){.cycles = (double)(VECTOR_CYCLES + latency) + write.beats});
}

void afe_mla_vector(afe_mla *mla, const afe_mla_routine *routine, const afe_mla_range box[AFE_MLA_RANK],
                    const afe_mla_tile *output, const afe_mla_tile *const *inputs) {
  COMMAND(mla);
  if (volume(box) < 1 || box[AFE_MLA_K].count != 1) afe_sim_refuse(mla, "a vector's box is empty, or has a loop K");
  afe_sim_issue(mla, AFE_MLA_VECTOR_QUEUE, mla->chip.matmul_issue_cycles);
  run_rows(mla, routine, box, output, inputs);
  time_rows(mla, routine, box, output, inputs);
}
