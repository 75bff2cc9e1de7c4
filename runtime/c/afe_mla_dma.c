/* The model's DMA channels. */
#include "afe_mla_model.h"

#include <string.h>

static void pause_queue(afe_mla *mla, int queue, int64_t cycles) {
  afe_sim_work(mla, queue, (Work){.cycles = (double)cycles});
}

/* A box of a tile, which may hold the elements between the box's too. */
static Access access_box(afe_mla *mla, const afe_mla_tile *tile, afe_mla_direction way, const afe_mla_range *box) {
  Runs runs = afe_sim_runs_of(tile);
  for (int axis = RANK; axis--;) {
    if (axis < RANK - 2 && mla->chip.parts_rows[tile->memory]) runs.has_gap = 1;
    afe_sim_add_tile_axis(&runs, tile, axis, box[axis].count, divide_up(box[axis].step, tile->box[axis].step));
  }
  return afe_sim_dma_access(mla, tile, way, runs);
}

static void demand_box(afe_mla *mla, Work *work, const afe_mla_tile *tile, afe_mla_direction way,
                       const afe_mla_range *box) {
  Access access = access_box(mla, tile, way, box);
  afe_sim_demand(mla, work, access.port, access.beats);
}

/* The longest parts of at most `most`, all about equal, that a count can be cut into. */
static int64_t even_part(int64_t count, int64_t most) { return divide_up(count, divide_up(count, most)); }

/* Beside an array of columns, sums are finished a vector at a time: up to as many channels as it has columns. */
static Work finish_vectors(afe_mla *mla, const afe_mla_tile *target, const afe_mla_tile *source,
                           const afe_mla_post *post) {
  const afe_mla_range *box = source->box;
  int64_t filters = even_part(box[4].count, mla->chip.columns);
  int64_t groups = even_part(box[3].count, mla->chip.columns / filters), vector[RANK] = {1, 1, 1, groups, filters};
  double channel_vectors = (double)(divide_up(box[3].count, groups) * divide_up(box[4].count, filters));
  double vectors = channel_vectors * (double)(box[0].count * box[1].count * box[2].count);
  Access sums = afe_sim_dma_access(mla, source, AFE_MLA_TO_HIGHER, afe_sim_box_runs(source, vector));
  Access write = afe_sim_dma_access(mla, target, AFE_MLA_FROM_LOWER, afe_sim_box_runs(target, vector));
  return afe_sim_drain(mla, post, vector, vectors, channel_vectors, sums, write);
}

/* Count the bytes of a transfer, and leave its work to the clock. */
static void time_transfer(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                          const afe_mla_post *post, const afe_mla_range *box) {
  static const afe_mla_range table[RANK] = {{0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, TABLE_ENTRIES, 1}};
  int rises = source->memory < target->memory, falls = source->memory > target->memory;
  int64_t latency = afe_sim_latency(mla, source->memory);
  Work work = {0};
  demand_box(mla, &work, source, rises ? AFE_MLA_TO_HIGHER : AFE_MLA_TO_LOWER, box);
  demand_box(mla, &work, target, falls ? AFE_MLA_FROM_HIGHER : AFE_MLA_FROM_LOWER, box);
  mla->counts.bytes[source->memory][target->memory] += volume(box) * size_of(target->type);
  for (const Extra *extra = afe_sim_extras(mla, post); extra->tile; extra++) {
    const afe_mla_tile *tile = extra->tile;
    const afe_mla_range *read = extra->is_table ? table : box;
    int64_t elements = 1;
    EACH(axis, RANK) if (!is_repeated(tile, (int)axis)) elements *= read[axis].count;
    mla->counts.bytes[tile->memory][source->memory] += elements * size_of(tile->type);
    demand_box(mla, &work, tile, AFE_MLA_TO_LOWER, read);
    if (afe_sim_latency(mla, tile->memory) > latency) latency = afe_sim_latency(mla, tile->memory);
  }
  if (post && rises && mla->chip.columns) work = finish_vectors(mla, target, source, post);
  int has_computed = mla->queues[ARRAY_QUEUE].done[ARRAY_QUEUE] ||
                     mla->queues[AFE_MLA_VECTOR_QUEUE].done[AFE_MLA_VECTOR_QUEUE];
  work.priority = has_computed ? volume(box) * size_of(target->type) : 0;
  afe_sim_work(mla, queue, work);
  pause_queue(mla, queue, (post ? FINISH_CYCLES : COPY_CYCLES) + latency);
}

static void transfer(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                     const afe_mla_post *post) {
  const afe_mla_range *box = (source->memory < target->memory ? source : target)->box;
  afe_sim_issue(mla, queue, mla->chip.dma_issue_cycles);
  int64_t elements = volume(box), size = size_of(target->type);
  if (!elements) {
    pause_queue(mla, queue, EMPTY_CYCLES);
    return;
  }
  if (post ? source->type != AFE_MLA_INT32 : size_of(source->type) != size)
    afe_sim_refuse(mla, "a transfer's types differ");
  Rows from = afe_sim_rows_of(mla, queue, source, box, 0), to = afe_sim_rows_of(mla, queue, target, box, 1);
  if (!post && from.is_dense && to.is_dense) {
    EACH_ROW(box) memcpy(ROW(to) + to.row[0], ROW(from) + from.row[0], (size_t)(to.width * size));
  } else {
    int32_t *values = afe_sim_temporary(mla, elements, sizeof *values);
    afe_sim_load_box(values, from, box);
    if (post) afe_sim_process(mla, queue, post, box, values);
    afe_sim_store_box(values, to, box);
  }
  time_transfer(mla, queue, target, source, post, box);
}

void afe_mla_dma(afe_mla *mla, int queue, const afe_mla_tile *target, const afe_mla_tile *source,
                 const afe_mla_post *post) {
  COMMAND(mla);
  transfer(mla, queue, target, source, post);
}

static void fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value) {
  afe_sim_issue(mla, queue, mla->chip.dma_issue_cycles);
  pause_queue(mla, queue, FILL_CYCLES);
  int64_t bytes = volume(target->box) * size_of(target->type);
  if (!bytes) return;
  Rows rows = afe_sim_rows_of(mla, queue, target, target->box, 1);
  int32_t *values = afe_sim_temporary(mla, rows.width, sizeof *values);
  EACH(n, rows.width) values[n] = value;
  EACH_ROW(target->box) afe_sim_store(values, &rows, ROW(rows));
  Work work = {0};
  demand_box(mla, &work, target, AFE_MLA_FROM_LOWER, target->box);
  afe_sim_work(mla, queue, work);
  mla->counts.bytes[target->memory][target->memory] += bytes;
}

void afe_mla_fill(afe_mla *mla, int queue, const afe_mla_tile *target, int32_t value) {
  COMMAND(mla);
  fill(mla, queue, target, value);
}
