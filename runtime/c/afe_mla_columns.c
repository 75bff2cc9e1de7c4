/* The time of an array of columns, as in the generated RTL: its steps, its fetches, and the drain of its sums. */
#include "afe_mla_model.h"

#include <math.h>

#define OUTPUT_LOOPS RANK /* B, OY, OX, G and K come first */
#define PIXEL_LOOPS AFE_MLA_G
#define CHANNEL_AXIS 2 /* of the weights */

/* The tiles of the accumulators that end in one command. Their sums leave as vectors, a step's outputs at a time. */
typedef struct {
  double tiles, vectors, channel_vectors;
  double revisited; /* the share of the tiles whose sums add to earlier ones */
  double last;      /* the last tile's share of the vectors */
} Drain;

static const afe_mla_feed *feed_of(const afe_mla_layer *layer, afe_mla_role role, int level) {
  for (const afe_mla_feed *const *feed = layer->feeds; *feed; feed++)
    if ((*feed)->role == role && level-- == 0) return *feed;
  return NULL;
}

/* The operations of a chain on each vector: one for each term and offset. */
static double operations_of(const afe_mla_post *post) {
  int operations = 0;
  for (; post; post = post->before) operations += post->count / 3 + post->count % 3;
  return operations;
}

static int varies_with_pixel(const afe_mla_tile *tile) {
  EACH(axis, PIXEL_LOOPS) if (!is_repeated(tile, (int)axis)) return 1;
  return 0;
}

Work afe_sim_drain(afe_mla *mla, const afe_mla_post *post, const int64_t *vector, double vectors,
                   double channel_vectors, Access sums, Access write) {
  static const int64_t whole_table[RANK] = {1, 1, 1, 1, TABLE_ENTRIES};
  Work work = {0};
  double each_vector = operations_of(post) + sums.beats, each_channel = 0;
  for (const Extra *extra = afe_sim_extras(mla, post); extra->tile; extra++) {
    Runs runs = afe_sim_box_runs(extra->tile, extra->is_table ? whole_table : vector);
    Access read = afe_sim_dma_access(mla, extra->tile, AFE_MLA_TO_LOWER, runs);
    int is_kept = !extra->is_table && !varies_with_pixel(extra->tile);
    *(is_kept ? &each_channel : &each_vector) += read.beats;
    afe_sim_demand(mla, &work, read.port, read.beats * (is_kept ? channel_vectors : vectors));
  }
  afe_sim_demand(mla, &work, sums.port, sums.beats * vectors);
  afe_sim_demand(mla, &work, write.port, write.beats * vectors);
  work.cycles = fmax(work.cycles, channel_vectors * each_channel + vectors * fmax(each_vector, write.beats));
  return work;
}

/* Add a share of some work to other work, which it follows. */
static void add_share(afe_mla *mla, Work *total, Work part, double share) {
  double cycles = total->cycles + share * part.cycles;
  EACH(n, part.port_count) afe_sim_demand(mla, total, part.ports[n], share * part.beats[n]);
  total->cycles = fmax(total->cycles, cycles);
}

static Drain drain_of(const afe_mla_layer *layer, const afe_mla_range *loops, const int64_t *spans) {
  Drain drain = {1, 1, 1, 0, 1};
  double visits = 1, first_visits = 1;
  EACH(loop, AFE_MLA_LOOPS) {
    int64_t span = spans[loop], first = loops[loop].first / span * span, end = last_of(loops[loop]) + 1;
    if (end % span && end != layer->sizes[loop]) return (Drain){0};
    int64_t tiles = divide_up(end - first, span), steps = divide_up(end - first, layer->unrolls[loop]);
    drain.tiles *= (double)tiles;
    if (loop >= OUTPUT_LOOPS) {
      visits *= (double)tiles;
      if (first) first_visits = 0;
      continue;
    }
    drain.vectors *= (double)steps;
    drain.channel_vectors *= (double)(loop < PIXEL_LOOPS ? tiles : steps);
    drain.last *= (double)(steps - (tiles - 1) * divide_up(span, layer->unrolls[loop])) / (double)steps;
  }
  drain.vectors *= visits, drain.channel_vectors *= visits, drain.last /= visits;
  drain.revisited = 1 - first_visits / visits;
  return drain;
}

static Work drain_work(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_tile *output, const afe_mla_post *post,
                       Drain drain) {
  Runs vector = afe_sim_box_runs(output, layer->unrolls);
  Access write = afe_sim_access(mla, output, AFE_MLA_FROM_LOWER, vector), none = {0, 0};
  Work work = {0};
  add_share(mla, &work, afe_sim_drain(mla, post, layer->unrolls, drain.vectors, drain.channel_vectors, none, write),
            1 - drain.revisited);
  if (drain.revisited > 0) {
    Access sums = afe_sim_access(mla, output, AFE_MLA_TO_LOWER, vector);
    add_share(mla, &work, afe_sim_drain(mla, NULL, layer->unrolls, drain.vectors, 0, sums, write), drain.revisited);
  }
  return work;
}

/* Each multiplier picks its own element out of a beat. So windows that overlap share a run, and a run passes over a gap
 * if that saves a beat. */
static void add_shared_axis(Runs *runs, int64_t count, int64_t stride, int64_t beat_bits) {
  int64_t joined = runs->bytes + (count - 1) * stride;
  int saves = divide_up(8 * joined, beat_bits) < count * divide_up(8 * runs->bytes, beat_bits);
  if (runs->count == 1 && stride > 0 && (stride <= runs->bytes || saves)) runs->bytes = joined;
  else runs->count *= (double)count;
}

/* One step's elements of the image. */
static Runs image_runs(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_tile *image) {
  const int64_t *lanes = layer->unrolls;
  int64_t beat_bits = mla->chip.bandwidths[afe_sim_port(mla, image->memory, image->role, AFE_MLA_TO_LOWER)];
  Runs runs = afe_sim_runs_of(image);
  add_shared_axis(&runs, lanes[AFE_MLA_C], image->strides[4], beat_bits);
  add_shared_axis(&runs, lanes[AFE_MLA_G], image->strides[3], beat_bits);
  for (int axis = 2; axis--;) {
    int64_t stride = image->strides[1 + axis], step = image->box[1 + axis].step;
    add_shared_axis(&runs, lanes[AFE_MLA_FY + axis], stride * layer->dilations[axis] / step, beat_bits);
    add_shared_axis(&runs, lanes[AFE_MLA_OY + axis], stride * layer->strides[axis] / step, beat_bits);
  }
  add_shared_axis(&runs, lanes[AFE_MLA_B], image->strides[0], beat_bits);
  return runs;
}

static Runs weight_runs(const afe_mla_layer *layer, const afe_mla_tile *weights) {
  const int64_t *lanes = layer->unrolls;
  int64_t counts[RANK] = {lanes[AFE_MLA_FY], lanes[AFE_MLA_FX], lanes[AFE_MLA_C], lanes[AFE_MLA_G], lanes[AFE_MLA_K]};
  Runs runs = afe_sim_runs_of(weights);
  if (weights->strides[CHANNEL_AXIS] == runs.bytes) { /* They are transposed, as the keys of attention are. */
    afe_sim_add_tile_axis(&runs, weights, CHANNEL_AXIS, counts[CHANNEL_AXIS], 1);
    counts[CHANNEL_AXIS] = 1;
  }
  for (int axis = RANK; axis--;) afe_sim_add_tile_axis(&runs, weights, axis, counts[axis], 1);
  return runs;
}

/* How many tiles of these spans a box meets. */
static double tiles_in(const afe_mla_range *loops, const int64_t *spans) {
  double tiles = 1;
  EACH(loop, AFE_MLA_LOOPS) tiles *= (double)divide_up(loops[loop].count, spans[loop]);
  return tiles;
}

/* The cycles of the instructions that stream some pixels of one row. */
static double row_cycles(const afe_mla_chip *chip, int64_t pixels) {
  int64_t most = chip->instruction_pixels, least = chip->instruction_cycles;
  double whole = (double)(pixels / most) * fmax((double)most, (double)least);
  return whole + (pixels % most ? fmax((double)(pixels % most), (double)least) : 0);
}

/* The cycles of a box's steps, with those that its instructions and its preloads add. */
static double stream_cycles(const afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops, double steps) {
  const afe_mla_chip *chip = &mla->chip;
  const afe_mla_feed *staying = feed_of(layer, (afe_mla_role)chip->preloaded_role, 0);
  if (!staying || !(chip->preload_cycles || chip->instruction_pixels)) return steps;
  double loads = tiles_in(loops, staying->spans), cycles = steps, first_instruction = steps / loads;
  if (chip->instruction_pixels) {
    int64_t width = loops[AFE_MLA_OX].count, span = staying->spans[AFE_MLA_OX], row = width < span ? width : span;
    cycles = steps / (double)width * ((double)(width / row) * row_cycles(chip, row) + row_cycles(chip, width % row));
    first_instruction = row_cycles(chip, row < chip->instruction_pixels ? row : chip->instruction_pixels);
  }
  double hidden = chip->hides_preload ? first_instruction : 0;
  return cycles + loads * fmax((double)chip->preload_cycles - hidden, 0);
}

/* The steps for which an input stays in the multipliers. */
static double steps_held(const afe_mla_layer *layer, const afe_mla_range *loops, afe_mla_role role, double steps) {
  const afe_mla_feed *feed = feed_of(layer, role, 0);
  return feed ? steps / tiles_in(loops, feed->spans) : 1;
}

/* The steps, with the waits of those that add to a vector in memory before its last sum has been written. */
static double in_place_cycles(const afe_mla_layer *layer, const afe_mla_range *loops, double steps) {
  double vectors = 1;
  EACH(loop, OUTPUT_LOOPS) vectors *= (double)divide_up(loops[loop].count, layer->unrolls[loop]);
  double apart = fmax(steps_held(layer, loops, AFE_MLA_I1, steps), steps_held(layer, loops, AFE_MLA_I2, steps));
  return vectors + (steps - vectors) * fmax(1, ADD_IN_PLACE_CYCLES / apart);
}

/* How many tiles of these spans the accumulators hold at once, given that they have two buffers. */
static double ring_of(const afe_mla *mla, const afe_mla_layer *layer, int memory, const int64_t *spans) {
  int64_t bytes = size_of(AFE_MLA_INT32);
  EACH(loop, OUTPUT_LOOPS)
    bytes *= divide_up(spans[loop] < layer->sizes[loop] ? spans[loop] : layer->sizes[loop], layer->unrolls[loop]);
  return fmin(fmax((double)(mla->chip.bytes[memory] / bytes), 2), MOST_TILES);
}

void afe_sim_time_columns(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range *loops,
                          const afe_mla_tile *const *tiles, const afe_mla_post *post) {
  double steps = tiles_in(loops, layer->unrolls), passes = (double)afe_sim_passes(mla, tiles);
  Work first_fetch = {0}, compute = {0};
  for (afe_mla_role role = AFE_MLA_I1; role <= AFE_MLA_I2; role++) {
    const afe_mla_feed *feed = feed_of(layer, role, 0);
    if (!tiles[role] || !feed) continue;
    Runs runs = role == AFE_MLA_I1 ? image_runs(mla, layer, tiles[role]) : weight_runs(layer, tiles[role]);
    Access fetch = afe_sim_access(mla, tiles[role], AFE_MLA_TO_LOWER, runs);
    afe_sim_demand(mla, &first_fetch, fetch.port, fetch.beats);
    afe_sim_demand(mla, &compute, fetch.port, fetch.beats * (passes * tiles_in(loops, feed->spans) - 1));
  }
  const afe_mla_feed *accumulators = feed_of(layer, AFE_MLA_O, 0), *above = feed_of(layer, AFE_MLA_O, 1);
  Drain drain = drain_of(layer, loops, above ? above->spans : layer->unrolls);
  Work draining = {0}, after = {0};
  if (drain.tiles) draining = drain_work(mla, layer, tiles[AFE_MLA_O], post, drain);
  double stepping = stream_cycles(mla, layer, loops, steps);
  if (!above && !mla->chip.instruction_pixels) stepping = fmax(stepping, in_place_cycles(layer, loops, steps));
  stepping *= passes;

  if (above && above->buffers == 1) {
    compute.cycles = fmax(compute.cycles, stepping);
    after = draining;
    after.cycles += drain.tiles * TURN_CYCLES;
    /* The feeds run ahead during each drain but the last, which saves time if the steps would wait for them. */
    double ahead = fmin(fmin(compute.cycles - stepping, after.cycles), drain.tiles * STEPS_AHEAD * first_fetch.cycles);
    after.cycles -= ahead * (1 - drain.last);
    EACH(n, after.port_count) after.cycles = fmax(after.cycles, after.beats[n]);
  } else if (drain.tiles) { /* Each tile but the last drains beside the steps of the next. */
    int reading = afe_sim_port(mla, accumulators->memory, AFE_MLA_O, AFE_MLA_TO_LOWER);
    if (above && reading == afe_sim_port(mla, accumulators->memory, AFE_MLA_O, AFE_MLA_TO_HIGHER))
      stepping += drain.vectors * (1 - drain.last);
    double alone = fmax(compute.cycles, stepping);
    compute.cycles = alone / drain.tiles;
    add_share(mla, &compute, draining, 1 - drain.last);
    /* Each tile of the ring is filled and drained in turn. */
    double in_turn = alone + draining.cycles + drain.tiles * TURN_CYCLES;
    double ring = above ? ring_of(mla, layer, accumulators->memory, above->spans) : MOST_TILES;
    compute.cycles = fmax(compute.cycles, fmax(alone, in_turn * (1 - drain.last) / ring + alone * drain.last));
    add_share(mla, &after, draining, drain.last);
  } else {
    compute.cycles = fmax(compute.cycles, stepping);
  }
  first_fetch.cycles += (double)afe_sim_array_setup(mla, layer);
  afe_sim_work(mla, ARRAY_QUEUE, first_fetch);
  afe_sim_work(mla, ARRAY_QUEUE, compute);
  afe_sim_work(mla, ARRAY_QUEUE, after);
}
