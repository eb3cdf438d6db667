// Truncation, Gumbel noise and argmax, and the softmax statistics behind logprobs.
#include "pool.h"

// The noise uses only correctly rounded operations, in the order of kernels/noise.py, and gives its bits.
INLINE words mix(words x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// log((1 + s) / (1 - s)) for small s
INLINE floats log_ratio(floats s) {
  floats square = s * s;
  return (s + s) * ((((square * (1.0f / 9) + 1.0f / 7) * square + 1.0f / 5) * square + 1.0f / 3) * square + 1);
}

INLINE floats logarithm(floats x) {
  ints exponent = ((ints)x - 0x3f3504f3) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  floats mantissa = (floats)((words)x - ((words)exponent << 23));
  return to_floats(exponent) * 0.693147180559945f + log_ratio((mantissa - 1) / (mantissa + 1));
}

INLINE floats gumbel(uint64_t key, ints tokens) {
  words bits = mix(mix((words)tokens ^ (uint32_t)key) + (uint32_t)(key >> 32));
  floats uniform = (to_floats((ints)(bits >> 1)) + 0.5f) * 0x1p-31f;
  uniform = choose(uniform < 1, uniform, splat(1 - 0x1p-24f));
  floats waiting = choose(uniform < 0.25f, log_ratio(uniform / (2 - uniform)), -logarithm(1 - uniform));
  return -logarithm(waiting);
}

static float peak_of(const float *row, i64 width) {
  floats peaks = splat(-INFINITY);
  for (i64 i = 0; i < width; i += LANES) peaks = maximum(load_some(row + i, width - i, -INFINITY), peaks);
  return lane_maximum(peaks);
}

// Sums the weights of the scores at or above `floor`. With no weights, it counts those scores.
static float mass_from(const float *scores, const float *weights, i64 width, float floor) {
  floats sums[4][GROUP_VECTORS] = {0};
  for (i64 first = 0; first < width; first += 4 * GROUP)
    UNROLL for (int v = 0; v < 4 * GROUP_VECTORS; v++) {
      i64 i = first + v * LANES;
      floats weight = weights ? load_some(weights + i, width - i, 0) : splat(1);
      sums[v / GROUP_VECTORS][v % GROUP_VECTORS] += choose(load_some(scores + i, width - i, NAN) >= floor, weight, splat(0));
    }
  return (group_sum(sums[0]) + group_sum(sums[1])) + (group_sum(sums[2]) + group_sum(sums[3]));
}

// The highest floor that keeps `wanted` mass. Scores are at most zero, and negative floats fall as
// their bit patterns rise, so bisecting the patterns finds it exactly, with no sort.
static float floor_keeping(const float *scores, const float *weights, i64 width, float wanted) {
  union { uint32_t bits; float value; } low = {.value = -0.0f}, high = {.value = -INFINITY}, middle;
  while (low.bits < high.bits) {
    middle.bits = low.bits + (high.bits - low.bits) / 2;
    if (mass_from(scores, weights, width, middle.value) >= wanted) high.bits = middle.bits;
    else low.bits = middle.bits + 1;
  }
  return high.value;
}

typedef struct {
  double temperature, top_k, top_p, log_min_p;
  uint64_t key;
} Draw;

static void perturb(float *row, i64 width, const Draw *draw) {
  float peak = peak_of(row, width), floor = -INFINITY;
  for (i64 i = 0; i < width; i += LANES)
    store_some(row + i, (load_some(row + i, width - i, 0) - peak) / (float)draw->temperature, width - i);
  if (draw->top_k > 0 && draw->top_k < width) floor = floor_keeping(row, NULL, width, draw->top_k);
  if (draw->top_p < 1) {
    float *weights = scratch(FOR_ITEM, width * sizeof(float));
    for (i64 i = 0; i < width; i += LANES) store_some(weights + i, exponential(load_some(row + i, width - i, 0)), width - i);
    floor = fmaxf(floor, floor_keeping(row, weights, width, (float)draw->top_p * mass_from(row, weights, width, floor)));
  }
  floor = fmaxf(floor, draw->log_min_p);
  for (i64 i = 0; i < width; i += LANES) {
    floats scores = load_some(row + i, width - i, 0);
    floats noisy = scores + gumbel(draw->key, lane_numbers() + (int32_t)i);
    store_some(row + i, choose(scores >= floor, noisy, splat(-INFINITY)), width - i);
  }
}

typedef struct {
  float *logits;  // [rows, width]
  const Draw *draws;
  i64 *tokens;
  i64 rows, width;
} Sample;

static void sample_row(const void *context, i64 row) {
  const Sample *a = context;
  float *scores = a->logits + row * a->width;
  if (a->draws[row].temperature > 0) perturb(scores, a->width, &a->draws[row]);
  float peak = peak_of(scores, a->width);
  i64 token = 0;
  while (token + LANES < a->width && !any(load(scores + token) == peak)) token += LANES;
  while (token < a->width && scores[token] != peak) token++;
  a->tokens[row] = isfinite(peak) ? token : -1;
}

void sample(const Sample *a) { parallel(sample_row, a, a->rows, a->rows * a->width); }
EXPORT_KERNEL(sample, Sample);

typedef struct {
  const float *logits;  // [rows, width]
  float *out;           // [rows, 3]
  i64 rows, width;
} Summarise;

static void summarise_row(const void *context, i64 row) {
  const Summarise *a = context;
  const float *logits = a->logits + row * a->width;
  float peak = peak_of(logits, a->width);
  floats totals[GROUP_VECTORS] = {0}, moments[GROUP_VECTORS] = {0};
  for (i64 first = 0; first < a->width; first += GROUP)
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
      i64 i = first + v * LANES;
      floats gap = maximum(load_some(logits + i, a->width - i, -INFINITY) - peak, splat(-100));
      floats weight = exponential(gap);
      totals[v] += weight;
      moments[v] = fused(weight, gap, moments[v]);
    }
  float total = group_sum(totals), log_total = logarithm(splat(total))[0];
  float *out = a->out + 3 * row;
  out[0] = peak, out[1] = log_total, out[2] = log_total - group_sum(moments) / total;
}

void summarise(const Summarise *a) { parallel(summarise_row, a, a->rows, a->rows * a->width * 4); }
EXPORT_KERNEL(summarise, Summarise);

typedef struct {
  const float *scores;  // [rows, width]
  i64 *tokens;          // [rows, count]
  float *shares;
  i64 rows, width, count;
} Likeliest;

static void likeliest_of_row(const void *context, i64 row) {
  const Likeliest *a = context;
  const float *scores = a->scores + row * a->width, peak = peak_of(scores, a->width);
  i64 *tokens = a->tokens + row * a->count;
  float *best = a->shares + row * a->count;
  for (i64 rank = 0; rank < a->count; rank++) tokens[rank] = -1, best[rank] = -INFINITY;
  floats totals[GROUP_VECTORS] = {0};
  for (i64 first = 0; first < a->width; first += GROUP)
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
      const i64 i = first + v * LANES;
      const floats some = load_some(scores + i, a->width - i, -INFINITY);
      totals[v] += exponential(some - peak);
      for (int lane = 0; any(some > best[a->count - 1]) && lane < LANES; lane++) {
        i64 rank = a->count;
        for (; rank && some[lane] > best[rank - 1]; rank--)
          if (rank < a->count) best[rank] = best[rank - 1], tokens[rank] = tokens[rank - 1];
        if (rank < a->count) best[rank] = some[lane], tokens[rank] = i + lane;
      }
    }
  const float total = group_sum(totals);
  for (i64 rank = 0; rank < a->count; rank++)
    if (isfinite(peak) && tokens[rank] >= 0) best[rank] = expf(best[rank] - peak) / total;
    else tokens[rank] = -1, best[rank] = 0;
}

void likeliest(const Likeliest *a) { parallel(likeliest_of_row, a, a->rows, a->rows * a->width * 2); }
EXPORT_KERNEL(likeliest, Likeliest);
