// Mixture of experts: choosing each row's experts, multiplying by them, and mixing their outputs.
//
// A "pair" is one row with one of its chosen experts. With a top-k of 2, row 3 has the pairs 6 and 7.
#include "panels.h"

// ---- Routing ----

typedef struct {
  const float *logits;         // [num_rows, num_experts]
  const float *expert_scales;  // [num_experts], or null.
  int32_t *expert_ids;         // [num_rows, top_k], best first.
  float *routing_weights;      // [num_rows, top_k]
  i64 num_rows;
  i64 num_experts;
  i64 top_k;
  i64 normalise;  // The softmax is over the chosen experts alone, so their weights sum to one.
} RouteArgs;

// Returns the best expert that has not been chosen. The lowest id wins a tie.
INLINE i64 best_remaining_expert(const float *logits, const char *is_chosen, i64 num_experts) {
  i64 best = -1;
  for (i64 expert = 0; expert < num_experts; expert++) {
    if (is_chosen[expert]) continue;
    if (best < 0 || logits[expert] > logits[best]) best = expert;
  }
  return best;
}

static void route_row(const void *context, i64 row) {
  const RouteArgs *args = context;
  const float *logits = args->logits + row * args->num_experts;
  int32_t *expert_ids = args->expert_ids + row * args->top_k;
  float *weights = args->routing_weights + row * args->top_k;
  char *is_chosen = scratch(SCRATCH_ITEM, args->num_experts);
  memset(is_chosen, 0, args->num_experts);

  float total = 0;
  for (i64 choice = 0; choice < args->top_k; choice++) {
    const i64 expert = best_remaining_expert(logits, is_chosen, args->num_experts);
    is_chosen[expert] = 1;
    expert_ids[choice] = expert;
    weights[choice] = scalar_exponential(logits[expert] - logits[expert_ids[0]]);
    total += weights[choice];
  }

  if (!args->normalise) {
    for (i64 expert = 0; expert < args->num_experts; expert++) {
      if (!is_chosen[expert]) total += scalar_exponential(logits[expert] - logits[expert_ids[0]]);
    }
  }

  for (i64 choice = 0; choice < args->top_k; choice++) {
    weights[choice] /= total;
    if (args->expert_scales) weights[choice] *= args->expert_scales[expert_ids[choice]];
  }
}

void route(const RouteArgs *args) {
  parallel_for(route_row, args, args->num_rows, args->num_rows * args->num_experts * args->top_k * 16);
}
EXPORT_KERNEL(route, RouteArgs);

// ---- Multiplying ----

typedef struct {
  Weight weight;              // The experts' matrices one after another, each padded to whole panels.
  const float *x;             // [num_pairs / pairs_per_row, inputs]
  const int32_t *expert_ids;  // [num_pairs]
  float *out;                 // [num_pairs, outputs]
  i64 num_pairs;
  i64 outputs;        // The outputs of one expert, without padding.
  i64 pairs_per_row;  // This many neighbouring pairs share a row of x.
  i64 num_experts;
} ExpertLinearArgs;

// Returns a view of one expert's part of the stacked weight.
static Weight expert_weight(const ExpertLinearArgs *args, i64 expert) {
  Weight weight = args->weight;
  const i64 first_output = expert * (weight.outputs / args->num_experts);
  const i64 first_panel = first_output / PANEL_WIDTH;
  const i64 scales_per_output = is_grouped(weight.type) ? weight.num_steps / weight.group_size : 1;
  const i64 first_scale = first_output * scales_per_output;

  weight.outputs = args->outputs;
  if (is_block_type(weight.type)) weight.panels += first_panel * quant_block_panel_bytes(&weight);
  else weight.panels += first_panel * panel_bytes(weight.type, weight.num_steps);
  if (weight.scales) weight.scales = (const char *)weight.scales + first_scale * scale_bytes(weight.type);
  if (weight.offsets) weight.offsets += first_scale;
  if (weight.bias) weight.bias += first_output;
  if (weight.headers) weight.headers += first_panel;
  return weight;
}

// Multiplies each pair by its expert. An expert's rows are gathered first, so that its weights are read once.
void expert_linear(const ExpertLinearArgs *args) {
  const i64 inputs = args->weight.inputs;
  const i64 outputs = args->outputs;
  float *gathered = scratch(SCRATCH_EXPERT, args->num_pairs * (inputs + outputs) * sizeof(float));
  float *results = gathered + args->num_pairs * inputs;

  for (i64 expert = 0; expert < args->num_experts; expert++) {
    i64 num_rows = 0;
    for (i64 pair = 0; pair < args->num_pairs; pair++) {
      if (args->expert_ids[pair] != expert) continue;
      memcpy(gathered + num_rows * inputs, args->x + pair / args->pairs_per_row * inputs, inputs * sizeof(float));
      num_rows++;
    }
    if (num_rows == 0) continue;

    linear(&(LinearArgs){.weight = expert_weight(args, expert), .x = gathered, .out = results, .num_rows = num_rows});

    const float *result = results;
    for (i64 pair = 0; pair < args->num_pairs; pair++) {
      if (args->expert_ids[pair] != expert) continue;
      memcpy(args->out + pair * outputs, result, outputs * sizeof(float));
      result += outputs;
    }
  }
}
EXPORT_KERNEL(expert_linear, ExpertLinearArgs);

// ---- Mixing ----

typedef struct {
  const float *expert_outputs;   // [num_rows, top_k, width]
  const float *routing_weights;  // [num_rows, top_k]
  const float *shared_outputs;   // [num_rows, width], or null if there is no shared expert.
  const float *shared_gates;     // [num_rows]
  float *out;                    // [num_rows, width]
  i64 num_rows;
  i64 top_k;
  i64 width;
} MixExpertsArgs;

static void mix_row(const void *context, i64 row) {
  const MixExpertsArgs *args = context;
  const i64 width = args->width;
  vec_f32 shared_weight = splat(0);
  if (args->shared_outputs) shared_weight = sigmoid(splat(args->shared_gates[row]));

  for (i64 i = 0; i < width; i += LANES) {
    vec_f32 total = splat(0);
    for (i64 pair = row * args->top_k; pair < (row + 1) * args->top_k; pair++) {
      const vec_f32 output = load_partial(args->expert_outputs + pair * width + i, width - i, 0);
      total = fmadd(output, splat(args->routing_weights[pair]), total);
    }
    if (args->shared_outputs) {
      const vec_f32 output = load_partial(args->shared_outputs + row * width + i, width - i, 0);
      total = fmadd(output, shared_weight, total);
    }
    store_partial(args->out + row * width + i, total, width - i);
  }
}

void mix_experts(const MixExpertsArgs *args) {
  parallel_for(mix_row, args, args->num_rows, args->num_rows * args->top_k * args->width);
}
EXPORT_KERNEL(mix_experts, MixExpertsArgs);
