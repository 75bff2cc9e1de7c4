/* Runs of the array.
 *
 * The layer's feeds say which box of the loops the weights, the image and the sums each stay for. Those boxes lie
 * inside one another, and give the order of the steps. */
#include "afe_mla_driver.h"

#include <stddef.h>

enum { MOST_TILES = 8 };

static const int image_order[LOOPS] = {AFE_MLA_C,  AFE_MLA_G,  AFE_MLA_FX, AFE_MLA_OX,
                                       AFE_MLA_FY, AFE_MLA_OY, AFE_MLA_B,  AFE_MLA_K};
static const int weight_order[LOOPS] = {AFE_MLA_K,  AFE_MLA_G,  AFE_MLA_C,  AFE_MLA_FX,
                                        AFE_MLA_FY, AFE_MLA_OX, AFE_MLA_OY, AFE_MLA_B};
/* For weights whose channels are consecutive, as the keys of attention are. */
static const int transposed_order[LOOPS] = {AFE_MLA_C,  AFE_MLA_K,  AFE_MLA_G,  AFE_MLA_FX,
                                            AFE_MLA_FY, AFE_MLA_OX, AFE_MLA_OY, AFE_MLA_B};
static const int weight_axes[AFE_MLA_RANK] = {AFE_MLA_FY, AFE_MLA_FX, AFE_MLA_C, AFE_MLA_G, AFE_MLA_K};
/* Where the feeds leave the order open. */
static const int step_order[LOOPS] = {AFE_MLA_OX, AFE_MLA_OY, AFE_MLA_B, AFE_MLA_C,
                                      AFE_MLA_FX, AFE_MLA_FY, AFE_MLA_K, AFE_MLA_G};

/* The spans of an operand's feed, counted from the lowest. Without that feed, the operand stays for one step. */
static const int64_t *spans_of(const afe_mla_layer *layer, afe_mla_role role, int number) {
  for (const afe_mla_feed *const *feed = layer->feeds; *feed; feed++)
    if ((*feed)->role == role && number-- == 0) return (*feed)->spans;
  return layer->unrolls;
}

static int is_within(const int64_t *inner, const int64_t *outer) {
  EACH(loop, LOOPS) if (inner[loop] > outer[loop]) return 0;
  return 1;
}

static void add_level(Mac *mac, int loop, int64_t span, int64_t extent, int64_t slot_stride) {
  Nest *nest = &mac->nest;
  nest->loops[nest->levels] = loop;
  nest->spans[nest->levels] = span;
  nest->extents[nest->levels] = extent;
  mac->slot_strides[nest->levels++] = slot_stride;
}

/* Add the levels that take the nest from covering `covered` to covering `spans`, or as much as the command has. */
static void add_levels(Mac *mac, int64_t *covered, const int64_t *spans, int is_in_tile) {
  EACH(position, LOOPS) {
    int loop = step_order[position];
    int64_t extent = least(spans[loop], mac->nest.stop[loop] - mac->nest.first[loop]), slot_stride = 0;
    if (extent <= covered[loop]) continue;
    if (is_in_tile && loop < OUTPUT_LOOPS)
      slot_stride = covered[loop] / mac->drain.unrolls[loop] * mac->drain.slot_strides[loop];
    add_level(mac, loop, covered[loop], extent, slot_stride);
    covered[loop] = extent;
  }
}

static void order_steps(Mac *mac, const afe_mla_layer *layer, const int64_t *tile) {
  const int64_t *image = spans_of(layer, AFE_MLA_I1, 0), *weights = spans_of(layer, AFE_MLA_I2, 0);
  const int64_t *staying = is_within(image, weights) ? weights : image; /* the other changes at every step */
  int64_t covered[LOOPS], staying_in_tile[LOOPS], parts = mac->nest.stop[LOOP_PART];
  EACH(loop, LOOPS) {
    covered[loop] = mac->drain.unrolls[loop];
    staying_in_tile[loop] = least(staying[loop], tile[loop]);
  }
  add_levels(mac, covered, staying_in_tile, 1);
  int64_t staying_levels = mac->nest.levels;
  add_levels(mac, covered, tile, 1);
  if (parts > 1) add_level(mac, LOOP_PART, 1, parts, 0);
  mac->tile_levels = mac->nest.levels;
  if (!is_within(staying, tile)) {
    add_levels(mac, covered, staying, 0);
    if (parts == 1) staying_levels = mac->nest.levels;
  }
  add_levels(mac, covered, layer->sizes, 0);
  if (staying == weights) mac->weight_levels = staying_levels;
  else mac->image_levels = staying_levels;
}

/* Find the command's place in its tile of sums, and the tile's in the accumulators. */
static void place_sums(afe_mla *mla, Mac *mac, const afe_mla_layer *layer, const int64_t *tile) {
  Drain *drain = &mac->drain;
  mac->ends_tile = mac->tile_slots = 1;
  EACH(loop, LOOPS) {
    int64_t first = mac->nest.first[loop], begun = first % tile[loop];
    mac->tile_first[loop] = first - begun;
    mac->ends_tile &= mac->nest.stop[loop] >= least(first - begun + tile[loop], layer->sizes[loop]);
    if (loop >= OUTPUT_LOOPS) continue;
    drain->spans[loop] = least(tile[loop], layer->sizes[loop]);
    drain->stops[loop] = layer->sizes[loop];
    drain->slot_strides[loop] = mac->tile_slots;
    mac->first_slot += begun / drain->unrolls[loop] * mac->tile_slots;
    mac->tile_slots *= divide_up(drain->spans[loop], drain->unrolls[loop]);
  }
  mac->tiles = least(DEPTH / mac->tile_slots, MOST_TILES);
  if (!mac->tiles) afe_driver_refuse(mla, "a tile of sums is larger than the accumulators");
}

static void address_image(afe_mla *mla, Mac *mac, const afe_mla_layer *layer, const afe_mla_tile *tile) {
  const int64_t *first = mac->nest.first;
  int64_t corner[AFE_MLA_RANK] = {first[AFE_MLA_B], 0, 0, first[AFE_MLA_G], first[AFE_MLA_C]};
  Stream *stream = &mac->image;
  stream->strides[AFE_MLA_B] = tile->strides[0];
  stream->strides[AFE_MLA_G] = tile->strides[3];
  stream->strides[AFE_MLA_C] = tile->strides[4];
  EACH(axis, 2) {
    Window window = {layer->strides[axis], layer->dilations[axis], layer->padding[axis], layer->lengths[axis]};
    int output = AFE_MLA_OY + axis, tap = AFE_MLA_FY + axis;
    corner[1 + axis] = first[output] * window.stride + first[tap] * window.dilation - window.padding;
    stream->strides[output] = window.stride / tile->box[1 + axis].step * tile->strides[1 + axis];
    stream->strides[tap] = window.dilation / tile->box[1 + axis].step * tile->strides[1 + axis];
    *(axis ? &mac->x : &mac->y) = window;
  }
  stream->port = afe_driver_port(mla, tile, AFE_MLA_TO_LOWER);
  stream->base = afe_driver_address(tile, corner);
  afe_driver_lay_out(stream, tile->type, image_order, mac->drain.unrolls, first, afe_driver_beat_bytes(mla, tile));
  afe_driver_step_by_planes(stream, tile, 3, AFE_MLA_G, mac->drain.unrolls, first);
  afe_driver_step_by_planes(stream, tile, 4, AFE_MLA_C, mac->drain.unrolls, first);
}

static void address_weights(afe_mla *mla, Mac *mac, const afe_mla_tile *tile) {
  int64_t corner[AFE_MLA_RANK];
  Stream *stream = &mac->weights;
  EACH(axis, AFE_MLA_RANK) {
    corner[axis] = mac->nest.first[weight_axes[axis]];
    stream->strides[weight_axes[axis]] = tile->strides[axis];
  }
  stream->port = afe_driver_port(mla, tile, AFE_MLA_TO_LOWER);
  stream->base = afe_driver_address(tile, corner);
  const int *order = stream->strides[AFE_MLA_C] == size_of(tile->type) ? transposed_order : weight_order;
  afe_driver_lay_out(stream, tile->type, order, mac->drain.unrolls, mac->nest.first, 0);
  for (int axis = AFE_MLA_G; axis <= AFE_MLA_K; axis++)
    afe_driver_step_by_planes(stream, tile, axis, axis, mac->drain.unrolls, mac->nest.first);
}

/* Why the array cannot run a command, or NULL. */
static const char *obstacle(const Mac *mac, const afe_mla_tile *output, const afe_mla_tile *image,
                            const afe_mla_tile *weights, const afe_mla_post *post) {
  int64_t columns = 1, rows = 1;
  EACH(loop, LOOPS) *(loop < OUTPUT_LOOPS ? &columns : &rows) *= mac->drain.unrolls[loop];
  if (columns > COLUMNS || rows > ROWS)
    return "the mapping unrolls a sum across the columns, or outputs down the rows. Compile the model again";
  if (mac->drain.combine != AFE_MLA_ADD && size_of(image->type) > IMAGE_LATCH_BYTES)
    return "a maximum or minimum is of numbers wider than the multipliers. Widen input_precision";
  const int64_t *lanes = mac->drain.unrolls, *first = mac->nest.first;
  int64_t image_lanes[AFE_MLA_RANK] = {0, 0, 0, lanes[AFE_MLA_G], lanes[AFE_MLA_C]};
  int64_t image_first[AFE_MLA_RANK] = {0, 0, 0, first[AFE_MLA_G], first[AFE_MLA_C]};
  int is_blocked = is_beyond_reach(output, lanes, first) || is_beyond_reach(weights, lanes, first) ||
                   is_beyond_reach(image, image_lanes, image_first);
  for (const afe_mla_post *link = post; link; link = link->before)
    EACH(source, link->count) is_blocked |= is_beyond_reach(link->sources[source].tile, lanes, first);
  if (is_blocked) return "the array would have to read or write a tensor in blocks. Compile the model again";
  return NULL;
}

void afe_mla_mac(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range loops[AFE_MLA_LOOPS],
                 const afe_mla_tile *output, const afe_mla_tile *image, const afe_mla_tile *weights,
                 const afe_mla_post *post) {
  if (!mla || mla->has_failed) return;
  if (weights && afe_driver_spans_planes(layer, output)) {
    afe_driver_mac_in_groups(mla, layer, loops, output, image, weights, post);
    return;
  }
  Mac mac = {.fill = layer->fill, .has_weights = weights != NULL, .drain.combine = layer->combine};
  EACH(loop, LOOPS) {
    mac.nest.first[loop] = loops[loop].first;
    mac.nest.stop[loop] = loops[loop].first + loops[loop].count;
    mac.drain.unrolls[loop] = least(layer->unrolls[loop], layer->sizes[loop]);
  }
  mac.nest.stop[LOOP_PART] = divide_up(size_of(image->type), IMAGE_BYTES);
  if (weights) mac.nest.stop[LOOP_PART] *= divide_up(size_of(weights->type), WEIGHT_BYTES);
  const char *reason = obstacle(&mac, output, image, weights, post);
  if (reason) afe_driver_refuse(mla, reason);

  const int64_t *tile = spans_of(layer, AFE_MLA_O, 1);
  int is_revisited = 0;
  for (int loop = OUTPUT_LOOPS; loop < LOOPS; loop++) is_revisited |= tile[loop] < layer->sizes[loop];
  place_sums(mla, &mac, layer, tile);
  order_steps(&mac, layer, tile);
  address_image(mla, &mac, layer, image);
  if (weights) address_weights(mla, &mac, weights);
  afe_driver_program(mla, &mac.drain, mac.nest.first, mac.nest.first, output, is_revisited ? output : NULL,
                     AFE_MLA_TO_LOWER, post);
  int is_conv = layer->sizes[AFE_MLA_FY] * layer->sizes[AFE_MLA_FX] * layer->sizes[AFE_MLA_OY] > 1;
  afe_driver_issue_mac(mla, is_conv ? AFE_MLA_CONV : AFE_MLA_MATMUL, &mac);
}
