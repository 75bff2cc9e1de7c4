/* The model's post-processing unit, which turns finished sums into outputs. */
#include "afe_mla_model.h"

#include <math.h>
#include <string.h>

static void look_up(afe_mla *mla, int queue, const afe_mla_tile *table, int32_t *values, int64_t count) {
  afe_mla_range all[RANK] = {{0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, 1, 1}, {0, TABLE_ENTRIES, 1}};
  Rows rows = afe_sim_bare_rows(mla, queue, table, all, 0);
  int32_t entries[TABLE_ENTRIES];
  if (!rows.base) afe_sim_refuse(mla, "a table is empty");
  afe_sim_load(entries, &rows, rows.base);
  EACH(n, count) values[n] = entries[(uint8_t)values[n]];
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
    int is_multiplier = s % 3 == 2, is_offset = s >= count / 3 * 3;
    int32_t number = is_multiplier || is_offset ? as_bits((float)source.number) : (int32_t)source.number;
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

/* Append a tile to a list, unless it is NULL or is there already. Returns the list's new length. */
static int64_t append_once(Extra *extras, int64_t count, const afe_mla_tile *tile, int is_table) {
  if (!tile) return count;
  EACH(n, count) if (extras[n].tile == tile) return count;
  extras[count] = (Extra){tile, is_table};
  return count + 1;
}

const Extra *afe_sim_extras(afe_mla *mla, const afe_mla_post *post) {
  int64_t most = 1, count = 0;
  for (const afe_mla_post *link = post; link; link = link->before) most += link->count + 1;
  Extra *extras = afe_sim_temporary(mla, most, sizeof *extras);
  for (const afe_mla_post *link = post; link; link = link->before) {
    EACH(source, link->count) count = append_once(extras, count, link->sources[source].tile, 0);
    count = append_once(extras, count, link->table, 1);
  }
  extras[count].tile = NULL;
  return extras;
}
