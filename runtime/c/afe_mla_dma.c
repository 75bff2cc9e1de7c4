/* The model's DMA channels. */
#include "afe_mla_model.h"

#include <math.h>
#include <string.h>

static void transfer(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                     const afe_mla_post *post) {
  const afe_mla_range *box = (source->memory < target->memory ? source : target)->box;
  Moment *now = afe_sim_issue(mla, queue);
  int64_t elements = volume(box), size = size_of(target->type);
  if (!elements) return;
  if (post ? source->type != AFE_MLA_INT32 : size_of(source->type) != size)
    afe_sim_refuse(mla, "a transfer's types differ");
  Rows from = afe_sim_rows_of(mla, queue, source, box, 0), to = afe_sim_rows_of(mla, queue, target, box, 1);
  double start = now->cycle, end = start;
  if (!post && from.is_dense && to.is_dense) {
    EACH_ROW(box) memcpy(ROW(to) + to.row[0], ROW(from) + from.row[0], (size_t)(to.width * size));
  } else {
    int32_t *values = afe_sim_temporary(mla, elements, sizeof *values);
    afe_sim_load_box(values, from, box);
    if (post) {
      afe_sim_process(mla, queue, post, box, values);
      end = afe_sim_read_extras(mla, post, box, source->memory, start);
    }
    afe_sim_store_box(values, to, box);
  }
  int rises = source->memory < target->memory, falls = source->memory > target->memory;
  afe_mla_direction out = rises ? AFE_MLA_TO_HIGHER : AFE_MLA_TO_LOWER;
  afe_mla_direction in = falls ? AFE_MLA_FROM_HIGHER : AFE_MLA_FROM_LOWER;
  end = fmax(end, afe_sim_carry(mla, source->memory, source->role, out, start, elements * size_of(source->type)));
  now->cycle = fmax(end, afe_sim_carry(mla, target->memory, target->role, in, start, elements * size));
  mla->counts.bytes[source->memory][target->memory] += elements * size;
}

void afe_mla_dma(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                 const afe_mla_post *post) {
  COMMAND(mla);
  transfer(mla, queue, target, source, post);
}

static void fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value) {
  Moment *now = afe_sim_issue(mla, queue);
  int64_t bytes = volume(target->box) * size_of(target->type);
  if (!bytes) return;
  Rows rows = afe_sim_rows_of(mla, queue, target, target->box, 1);
  int32_t *values = afe_sim_temporary(mla, rows.width, sizeof *values);
  EACH(n, rows.width) values[n] = value;
  EACH_ROW(target->box) afe_sim_store(values, &rows, ROW(rows));
  now->cycle = afe_sim_carry(mla, target->memory, target->role, AFE_MLA_FROM_LOWER, now->cycle, bytes);
  mla->counts.bytes[target->memory][target->memory] += bytes;
}

void afe_mla_fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value) {
  COMMAND(mla);
  fill(mla, queue, target, value);
}
