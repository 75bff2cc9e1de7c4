/* The model's post-processing unit, which turns finished sums into outputs. */
#include "afe_mla_model.h"

#include <math.h>
#include <string.h>

static float as_float(int32_t bits) { return (union { int32_t bits; float number; }){bits}.number; }
static int32_t as_bits(float number) { return (union { float number; int32_t bits; }){number}.bits; }

static void look_up(afe_mla *mla, int queue, const afe_mla_tile *table, int32_t *values, int64_t count) {
  afe_mla_range all[RANK] = {{0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, 256, 1}};
  Rows rows = afe_sim_bare_rows(mla, queue, table, all, 0);
  int32_t entries[256];
  if (!rows.base) afe_sim_refuse(mla, "a table is empty");
  afe_sim_load(entries, &rows, rows.base);
  EACH(n, count) values[n] = entries[values[n] & 255];
}

static void requantize(afe_mla *mla, int queue, const afe_mla_post *post, const afe_mla_range *box, int32_t *values) {
  int64_t width = box[3].count * box[4].count, count = post->count;
  int32_t *operands = afe_sim_temporary(mla, count * width, sizeof *operands);
  float *totals = afe_sim_temporary(mla, width, sizeof *totals);
  float low = (float)(post->low - post->zero), high = (float)(post->high - post->zero);
  Rows *rows = afe_sim_temporary(mla, count, sizeof *rows);
  const uint8_t **loaded = afe_sim_temporary(mla, count, sizeof *loaded);
  EACH(s, count) {
    afe_mla_source source = post->sources[s];
    int32_t number = s % 3 == 2 || s >= count / 3 * 3 ? as_bits((float)source.number) : (int32_t)source.number;
    if (source.tile) rows[s] = afe_sim_rows_of(mla, queue, source.tile, box, 0), loaded[s] = NULL;
    else EACH(n, width) operands[s * width + n] = number;
  }
  EACH_ROW(box) {
    EACH(s, count) {
      if (post->sources[s].is_running) memcpy(operands + s * width, values, 4 * (size_t)width);
      if (post->sources[s].tile && loaded[s] != ROW(rows[s]))
        afe_sim_load(operands + s * width, &rows[s], loaded[s] = ROW(rows[s]));
    }
    EACH(term, count / 3) {
      const int32_t *x = operands + 3 * term * width, *bias = x + width, *multiplier = bias + width;
      EACH(n, width) {
        float product = (float)(int32_t)((uint32_t)x[n] + (uint32_t)bias[n]) * as_float(multiplier[n]);
        totals[n] = term ? totals[n] + product : product;
      }
    }
    EACH(n, width) {
      float total = count % 3 ? totals[n] + as_float(operands[(count - 1) * width + n]) : totals[n];
      total = total > low ? total : low; /* which is also where NaN goes */
      values[n] = (int32_t)rintf(total < high ? total : high) + post->zero;
    }
    values += width;
  }
}

void afe_sim_process(afe_mla *mla, int queue, const afe_mla_post *post, const afe_mla_range *box, int32_t *values) {
  if (!post->before) return;
  afe_sim_process(mla, queue, post->before, box, values);
  int64_t temporaries = mla->temporary_count;
  if (post->table) look_up(mla, queue, post->table, values, volume(box));
  else requantize(mla, queue, post, box, values);
  mla->temporary_count = temporaries;
}

static const afe_mla_tile *tile_of(const afe_mla_post *post, int source) {
  return source < post->count ? post->sources[source].tile : post->table;
}

double afe_sim_read_extras(afe_mla *mla, const afe_mla_post *post, const afe_mla_range *box, int memory, double start) {
  double end = start;
  for (const afe_mla_post *link = post; link; link = link->before) {
    for (int source = 0; source <= link->count; source++) {
      const afe_mla_tile *tile = tile_of(link, source);
      int is_new = tile != NULL;
      for (const afe_mla_post *other = link; other; other = other->before)
        for (int rival = other == link ? source + 1 : 0; rival <= other->count; rival++)
          is_new &= tile_of(other, rival) != tile;
      if (!is_new) continue;
      int64_t bytes = size_of(tile->type) * (link->table ? 256 : 1);
      for (int axis = 0; axis < RANK; axis++) bytes *= link->table || is_repeated(tile, axis) ? 1 : box[axis].count;
      mla->counts.bytes[tile->memory][memory] += bytes;
      end = fmax(end, afe_sim_carry(mla, tile->memory, tile->role, AFE_MLA_TO_LOWER, start, bytes));
    }
  }
  return end;
}
