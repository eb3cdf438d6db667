// Mixture of experts: choosing a row's experts, and mixing their outputs.
#include "pool.h"

typedef struct {
  const float *logits;  // [rows, experts]
  const float *scales;  // [experts] or null
  int32_t *chosen;      // [rows, choices], best first
  float *shares;        // [rows, choices]
  i64 rows, experts, choices, normalise;
} Route;

static void route_row(const void *context, i64 row) {
  const Route *a = context;
  const float *logits = a->logits + row * a->experts;
  int32_t *chosen = a->chosen + row * a->choices;
  float *shares = a->shares + row * a->choices, total = 0;
  char *taken = memset(scratch(FOR_ITEM, a->experts), 0, a->experts);
  for (i64 choice = 0; choice < a->choices; choice++) {
    i64 best = -1;
    for (i64 expert = 0; expert < a->experts; expert++)
      if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    taken[best] = 1, chosen[choice] = best;
    total += shares[choice] = exponential(splat(logits[best] - logits[chosen[0]]))[0];
  }
  for (i64 expert = 0; expert < a->experts && !a->normalise; expert++)
    if (!taken[expert]) total += exponential(splat(logits[expert] - logits[chosen[0]]))[0];
  for (i64 choice = 0; choice < a->choices; choice++) shares[choice] /= total;
  for (i64 choice = 0; choice < a->choices && a->scales; choice++) shares[choice] *= a->scales[chosen[choice]];
}

void route(const Route *a) { parallel(route_row, a, a->rows, a->rows * a->experts * a->choices * 16); }
EXPORT_KERNEL(route, Route);

typedef struct {
  const float *parts;   // [rows, choices, width]
  const float *shares;  // [rows, choices]
  const float *shared;  // [rows, width] or null
  const float *gates;   // [rows]
  float *out;           // [rows, width]
  i64 rows, choices, width;
} Mix;

static void mix_row(const void *context, i64 row) {
  const Mix *a = context;
  const floats opened = sigmoid(splat(a->shared ? a->gates[row] : 0));
  for (i64 i = 0; i < a->width; i += LANES) {
    floats total = splat(0);
    for (i64 pair = row * a->choices; pair < (row + 1) * a->choices; pair++)
      total = fused(load_some(a->parts + pair * a->width + i, a->width - i, 0), splat(a->shares[pair]), total);
    if (a->shared) total = fused(load_some(a->shared + row * a->width + i, a->width - i, 0), opened, total);
    store_some(a->out + row * a->width + i, total, a->width - i);
  }
}

void mix_experts(const Mix *a) { parallel(mix_row, a, a->rows, a->rows * a->choices * a->width); }
EXPORT_KERNEL(mix_experts, Mix);
