// Sampling by truncation, Gumbel noise and argmax, and the softmax statistics behind logprobs and draft trees.
#include "pool.h"

// ---- The noise ----
//
// These functions use only correctly rounded operations, in the order of kernels/noise.py, and so give the same bits.

INLINE vec_u32 hash32(vec_u32 x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// Returns log((1 + s) / (1 - s)), for a small s.
INLINE vec_f32 log_ratio(vec_f32 s) {
  const vec_f32 square = s * s;
  vec_f32 series = square * (1.0f / 9) + 1.0f / 7;
  series = series * square + 1.0f / 5;
  series = series * square + 1.0f / 3;
  series = series * square + 1;
  return (s + s) * series;
}

INLINE vec_f32 logarithm(vec_f32 x) {
  // Split x into 2^exponent * mantissa, with a mantissa between sqrt(1/2) and sqrt(2).
  const vec_i32 exponent = ((vec_i32)x - 0x3f3504f3) >> 23;
  const vec_f32 mantissa = (vec_f32)((vec_u32)x - ((vec_u32)exponent << 23));
  return to_f32(exponent) * 0.693147180559945f + log_ratio((mantissa - 1) / (mantissa + 1));
}

INLINE vec_f32 gumbel(uint64_t key, vec_i32 token_ids) {
  const vec_u32 first_hash = hash32((vec_u32)token_ids ^ (uint32_t)key);
  const vec_u32 bits = hash32(first_hash + (uint32_t)(key >> 32));
  vec_f32 uniform = (to_f32((vec_i32)(bits >> 1)) + 0.5f) * 0x1p-31f;
  uniform = where(uniform < 1, uniform, splat(1 - 0x1p-24f));

  // Both forms are -log(1 - uniform). The first avoids rounding 1 - uniform.
  const vec_f32 if_small = log_ratio(uniform / (2 - uniform));
  const vec_f32 if_large = -logarithm(1 - uniform);
  return -logarithm(where(uniform < 0.25f, if_small, if_large));
}

// ---- Truncation ----

static float row_max(const float *row, i64 width) {
  vec_f32 peaks = splat(-INFINITY);
  for (i64 i = 0; i < width; i += LANES) peaks = maximum(load_partial(row + i, width - i, -INFINITY), peaks);
  return reduce_max(peaks);
}

// Sums the weights of the scores at or above `threshold`. If `weights` is null, it counts those scores.
static float mass_at_or_above(const float *scores, const float *weights, i64 width, float threshold) {
  vec_f32 sums[4][REDUCTION_VECTORS] = {0};
  for (i64 first = 0; first < width; first += 4 * REDUCTION_LANES) {
    UNROLL for (int v = 0; v < 4 * REDUCTION_VECTORS; v++) {
      const i64 i = first + v * LANES;
      const vec_f32 weight = weights ? load_partial(weights + i, width - i, 0) : splat(1);
      const vec_i32 is_kept = load_partial(scores + i, width - i, NAN) >= threshold;
      sums[v / REDUCTION_VECTORS][v % REDUCTION_VECTORS] += where(is_kept, weight, splat(0));
    }
  }
  return (reduce_sum(sums[0]) + reduce_sum(sums[1])) + (reduce_sum(sums[2]) + reduce_sum(sums[3]));
}

typedef union {
  uint32_t bits;
  float value;
} FloatBits;

// Returns the highest threshold that keeps `wanted_mass`. Scores are at most zero, and a negative float falls as its
// bit pattern rises. So bisecting the bit patterns finds the threshold exactly, without a sort.
static float find_threshold(const float *scores, const float *weights, i64 width, float wanted_mass) {
  FloatBits low = {.value = -0.0f};
  FloatBits high = {.value = -INFINITY};
  while (low.bits < high.bits) {
    const FloatBits middle = {.bits = low.bits + (high.bits - low.bits) / 2};
    if (mass_at_or_above(scores, weights, width, middle.value) >= wanted_mass) high.bits = middle.bits;
    else low.bits = middle.bits + 1;
  }
  return high.value;
}

// See `SamplingMetadata` in interface.py.
typedef struct {
  double temperature;
  double top_k;
  double top_p;
  double log_min_p;
  uint64_t noise_key;
} SamplingMetadata;

// Returns the lowest score that top-k, top-p and min-p all keep.
INLINE float truncation_threshold(const float *scores, i64 width, const SamplingMetadata *sampling) {
  float threshold = -INFINITY;
  if (sampling->top_k > 0 && sampling->top_k < width) threshold = find_threshold(scores, NULL, width, sampling->top_k);

  if (sampling->top_p < 1) {
    float *weights = scratch(SCRATCH_ITEM, width * sizeof(float));
    for (i64 i = 0; i < width; i += LANES) {
      store_partial(weights + i, exponential(load_partial(scores + i, width - i, 0)), width - i);
    }
    const float wanted_mass = (float)sampling->top_p * mass_at_or_above(scores, weights, width, threshold);
    threshold = fmaxf(threshold, find_threshold(scores, weights, width, wanted_mass));
  }
  return fmaxf(threshold, sampling->log_min_p);
}

// ---- Sampling ----

// Replaces a row's logits with noisy scores, whose argmax is the sample. Truncated tokens get minus infinity.
static void perturb(float *row, i64 width, const SamplingMetadata *sampling) {
  const float peak = row_max(row, width);
  for (i64 i = 0; i < width; i += LANES) {
    const vec_f32 logits = load_partial(row + i, width - i, 0);
    store_partial(row + i, (logits - peak) / (float)sampling->temperature, width - i);
  }

  const float threshold = truncation_threshold(row, width, sampling);
  for (i64 i = 0; i < width; i += LANES) {
    const vec_f32 scores = load_partial(row + i, width - i, 0);
    const vec_f32 noisy = scores + gumbel(sampling->noise_key, lane_indices() + (int32_t)i);
    store_partial(row + i, where(scores >= threshold, noisy, splat(-INFINITY)), width - i);
  }
}

typedef struct {
  float *logits;                     // [num_rows, width]
  const SamplingMetadata *sampling;  // [num_rows]
  i64 *token_ids;                    // [num_rows]
  i64 num_rows;
  i64 width;
} SampleArgs;

static void sample_row(const void *context, i64 row) {
  const SampleArgs *args = context;
  const i64 width = args->width;
  float *scores = args->logits + row * width;
  if (args->sampling[row].temperature > 0) perturb(scores, width, &args->sampling[row]);

  // Find the first token with the best score: by whole vectors, and then one token at a time.
  const float peak = row_max(scores, width);
  i64 token_id = 0;
  while (token_id + LANES < width && !any_lane(load(scores + token_id) == peak)) token_id += LANES;
  while (token_id < width && scores[token_id] != peak) token_id++;
  args->token_ids[row] = isfinite(peak) ? token_id : -1;
}

void sample(const SampleArgs *args) { parallel_for(sample_row, args, args->num_rows, args->num_rows * args->width); }
EXPORT_KERNEL(sample, SampleArgs);

// ---- Softmax statistics ----

typedef struct {
  const float *logits;  // [num_rows, width]
  float *out;           // [num_rows, 3]: the peak, the log total and the entropy.
  i64 num_rows;
  i64 width;
} SummariseArgs;

static void summarise_row(const void *context, i64 row) {
  const SummariseArgs *args = context;
  const i64 width = args->width;
  const float *logits = args->logits + row * width;
  const float peak = row_max(logits, width);

  vec_f32 totals[REDUCTION_VECTORS] = {0};
  vec_f32 moments[REDUCTION_VECTORS] = {0};
  for (i64 first = 0; first < width; first += REDUCTION_LANES) {
    UNROLL for (int v = 0; v < REDUCTION_VECTORS; v++) {
      const i64 i = first + v * LANES;
      // Keep the gap finite, because zero times minus infinity would make the moment NaN.
      const vec_f32 gap = maximum(load_partial(logits + i, width - i, -INFINITY) - peak, splat(-100));
      const vec_f32 weight = exponential(gap);
      totals[v] += weight;
      moments[v] = fmadd(weight, gap, moments[v]);
    }
  }

  const float total = reduce_sum(totals);
  const float log_total = logarithm(splat(total))[0];
  float *out = args->out + 3 * row;
  out[0] = peak;
  out[1] = log_total;
  out[2] = log_total - reduce_sum(moments) / total;
}

void summarise(const SummariseArgs *args) {
  parallel_for(summarise_row, args, args->num_rows, args->num_rows * args->width * 4);
}
EXPORT_KERNEL(summarise, SummariseArgs);

// ---- The likeliest tokens ----

typedef struct {
  const float *scores;   // [num_rows, width]
  i64 *token_ids;        // [num_rows, top_k]
  float *probabilities;  // [num_rows, top_k]
  i64 num_rows;
  i64 width;
  i64 top_k;
} LikeliestArgs;

// Inserts a token into a list that is sorted best first, if its score beats the last one. Earlier tokens win ties.
INLINE void insert_sorted(float *best_scores, i64 *best_ids, i64 top_k, float score, i64 token_id) {
  i64 rank = top_k;
  while (rank > 0 && score > best_scores[rank - 1]) {
    if (rank < top_k) {
      best_scores[rank] = best_scores[rank - 1];
      best_ids[rank] = best_ids[rank - 1];
    }
    rank--;
  }
  if (rank < top_k) {
    best_scores[rank] = score;
    best_ids[rank] = token_id;
  }
}

static void likeliest_of_row(const void *context, i64 row) {
  const LikeliestArgs *args = context;
  const i64 width = args->width;
  const i64 top_k = args->top_k;
  const float *scores = args->scores + row * width;
  const float peak = row_max(scores, width);

  // The row of probabilities holds the best scores until the softmax's total is known.
  i64 *best_ids = args->token_ids + row * top_k;
  float *probabilities = args->probabilities + row * top_k;
  float *best_scores = probabilities;
  for (i64 rank = 0; rank < top_k; rank++) {
    best_ids[rank] = -1;
    best_scores[rank] = -INFINITY;
  }

  vec_f32 totals[REDUCTION_VECTORS] = {0};
  for (i64 first = 0; first < width; first += REDUCTION_LANES) {
    UNROLL for (int v = 0; v < REDUCTION_VECTORS; v++) {
      const i64 i = first + v * LANES;
      const vec_f32 candidates = load_partial(scores + i, width - i, -INFINITY);
      totals[v] += exponential(candidates - peak);
      for (int lane = 0; any_lane(candidates > best_scores[top_k - 1]) && lane < LANES; lane++) {
        insert_sorted(best_scores, best_ids, top_k, candidates[lane], i + lane);
      }
    }
  }

  const float total = reduce_sum(totals);
  for (i64 rank = 0; rank < top_k; rank++) {
    if (isfinite(peak) && best_ids[rank] >= 0) {
      probabilities[rank] = expf(best_scores[rank] - peak) / total;
    } else {
      best_ids[rank] = -1;
      probabilities[rank] = 0;
    }
  }
}

void likeliest(const LikeliestArgs *args) {
  parallel_for(likeliest_of_row, args, args->num_rows, args->num_rows * args->width * 2);
}
EXPORT_KERNEL(likeliest, LikeliestArgs);
