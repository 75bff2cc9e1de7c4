/* A run of the array whose steps each write several planes of the output.
 *
 * One step's lanes along a loop are evenly spaced. So the filters K of such a layer are given to the hardware as groups G
 * of one plane each, which all read the same image. */
#include "afe_mla_driver.h"

enum { MOST_LINKS = 2 * (LOADS + OPS), MOST_SOURCES = 3 * OPS, MOST_FEEDS = 3 * AFE_MLA_MEMORIES };

/* Room for the chain of post-processing, with its tiles in groups. */
typedef struct {
  int64_t plane;
  int link_count, source_count, tile_count;
  afe_mla_post links[MOST_LINKS];
  afe_mla_source sources[MOST_SOURCES];
  afe_mla_tile tiles[MOST_SOURCES];
  const afe_mla_tile *originals[MOST_SOURCES];
} Chain;

/* A tile whose last axis is K, with that axis cut into groups. */
static afe_mla_tile in_groups(const afe_mla_tile *tile, int64_t plane) {
  afe_mla_tile cut = *tile;
  afe_mla_range filters = tile->box[AFE_MLA_K];
  int64_t block = tile->blocks[AFE_MLA_K];
  cut.box[AFE_MLA_G] = (afe_mla_range){filters.first / plane, divide_up(filters.count, plane), 1};
  cut.box[AFE_MLA_K] = (afe_mla_range){0, plane, 1};
  cut.strides[AFE_MLA_G] = block == plane ? tile->jumps[AFE_MLA_K] : plane * tile->strides[AFE_MLA_K];
  cut.blocks[AFE_MLA_G] = block == plane ? 0 : block / plane;
  cut.jumps[AFE_MLA_G] = tile->jumps[AFE_MLA_K];
  cut.blocks[AFE_MLA_K] = 0;
  return cut;
}

/* A tile that two links read is loaded once, so it stays one tile. */
static const afe_mla_tile *chain_tile(Chain *chain, const afe_mla_tile *tile) {
  EACH(known, chain->tile_count) if (chain->originals[known] == tile) return &chain->tiles[known];
  chain->originals[chain->tile_count] = tile;
  chain->tiles[chain->tile_count] = in_groups(tile, chain->plane);
  return &chain->tiles[chain->tile_count++];
}

static const afe_mla_post *chain_in_groups(afe_mla *mla, Chain *chain, const afe_mla_post *post) {
  if (!post) return 0;
  if (chain->link_count == MOST_LINKS || chain->source_count + post->count > MOST_SOURCES) {
    afe_driver_refuse(mla, "post-processing has over 12 tensors or 10 terms and offsets");
    return 0;
  }
  afe_mla_post *link = &chain->links[chain->link_count++];
  afe_mla_source *sources = &chain->sources[chain->source_count];
  chain->source_count += post->count;
  EACH(at, post->count) {
    sources[at] = post->sources[at];
    if (sources[at].tile) sources[at].tile = chain_tile(chain, sources[at].tile);
  }
  *link = *post;
  link->sources = sources;
  link->before = chain_in_groups(mla, chain, post->before);
  return link;
}

static void counts_in_groups(int64_t counts[AFE_MLA_LOOPS], int64_t plane) {
  counts[AFE_MLA_G] = divide_up(counts[AFE_MLA_K], plane);
  counts[AFE_MLA_K] = plane;
}

int afe_driver_spans_planes(const afe_mla_layer *layer, const afe_mla_tile *output) {
  int64_t plane = output->blocks[AFE_MLA_K], lanes = layer->unrolls[AFE_MLA_K];
  if (!plane || lanes <= plane || layer->sizes[AFE_MLA_G] > 1) return 0;
  return lanes % plane == 0 && layer->sizes[AFE_MLA_K] % plane == 0;
}

void afe_driver_mac_in_groups(afe_mla *mla, const afe_mla_layer *layer, const afe_mla_range loops[AFE_MLA_LOOPS],
                              const afe_mla_tile *output, const afe_mla_tile *image, const afe_mla_tile *weights,
                              const afe_mla_post *post) {
  int64_t plane = output->blocks[AFE_MLA_K];
  afe_mla_layer grouped = *layer;
  afe_mla_feed feeds[MOST_FEEDS];
  counts_in_groups(grouped.sizes, plane);
  counts_in_groups(grouped.unrolls, plane);
  for (int number = 0; layer->feeds[number]; number++) {
    feeds[number] = *layer->feeds[number];
    counts_in_groups(feeds[number].spans, plane);
    grouped.feeds[number] = &feeds[number];
  }

  afe_mla_range box[AFE_MLA_LOOPS];
  EACH(loop, AFE_MLA_LOOPS) box[loop] = loops[loop];
  box[AFE_MLA_G] = (afe_mla_range){loops[AFE_MLA_K].first / plane, loops[AFE_MLA_K].count / plane, 1};
  box[AFE_MLA_K] = (afe_mla_range){0, plane, 1};

  afe_mla_tile own_output = in_groups(output, plane), own_weights = in_groups(weights, plane), shared_image = *image;
  shared_image.strides[AFE_MLA_G] = 0;
  Chain chain = {.plane = plane};
  afe_mla_mac(mla, &grouped, box, &own_output, &shared_image, &own_weights, chain_in_groups(mla, &chain, post));
}
