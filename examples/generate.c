/* Greedy generation in plain C: it takes a prompt's token ids as arguments, and prints the ids that follow.
 *
 *   afe compile FOLDER -o model --emit c --context 512
 *   make -C model
 *   cc -I model generate.c model/libmodel.a -lm -pthread -o generate
 *   ./generate 504 3575 282 4649 314
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#define THREADS 2
#define MAX_TOKENS 32

static _Alignas(MODEL_ALIGNMENT) unsigned char arena[MODEL_ARENA_BYTES_FOR(THREADS)];
static _Alignas(MODEL_ALIGNMENT) unsigned char state_memory[MODEL_STATE_BYTES];
static int64_t prompt[MODEL_PROMPT_GREATEST_tokens];
static float logits[MODEL_VOCABULARY];

static int64_t likeliest(void) {
  int64_t best = 0;
  for (int64_t id = 1; id < MODEL_VOCABULARY; id++)
    if (logits[id] > logits[best]) best = id;
  return best;
}

static int ends_text(int64_t id) {
  static const int64_t stop_ids[] = MODEL_STOP_IDS;
  for (const int64_t *stop = stop_ids; *stop >= 0; stop++)
    if (id == *stop) return 1;
  return 0;
}

int main(int argc, char **argv) {
  int tokens = argc - 1;
  if (tokens < 1 || tokens > MODEL_PROMPT_GREATEST_tokens) {
    fprintf(stderr, "give 1 to %d token ids\n", MODEL_PROMPT_GREATEST_tokens);
    return 2;
  }
  for (int token = 0; token < tokens; token++) prompt[token] = strtoll(argv[token + 1], NULL, 10);

  model_instance *model = model_open(model_weights, arena, sizeof arena, THREADS);
  model_state *state = model_reset(state_memory, sizeof state_memory);
  int status = model_run_prompt(model, state, tokens, prompt, logits);
  for (int made = 1; !status; made++) {
    int64_t id = likeliest();
    if (ends_text(id)) break;
    printf("%" PRId64 "\n", id);
    if (made == MAX_TOKENS || model_state_past(state) == MODEL_CONTEXT) break;
    status = model_run_step(model, state, &id, logits);
  }
  if (status) fprintf(stderr, "%s\n", status == MODEL_BAD_SIZE ? model_size_error(model) : model_failed_nodes(model));
  model_close(model);
  return status != 0;
}
