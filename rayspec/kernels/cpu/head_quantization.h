// Turns one head's query, key or value into integers with one scale. kv_cache.py explains the scheme.
#pragma once
#include "vector.h"

#define MAX_INT8_CODE 127
#define MAX_INT16_CODE 2047
#define MAX_HADAMARD_ORDER 64

// Replaces each two lanes that are `distance` apart with their sum and their difference.
INLINE vec_f32 butterfly_in_vector(vec_f32 x, const int distance) {
  vec_f32 partners;
  vec_f32 signs;
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    partners[lane] = x[lane ^ distance];
    signs[lane] = lane & distance ? -1 : 1;
  }
  return partners + signs * x;
}

// Multiplies each run of a head's dimensions by an orthonormal Hadamard matrix. The transform is its own inverse.
INLINE void hadamard_transform(float *head, i64 head_size) {
  const i64 order = min64(MAX_HADAMARD_ORDER, head_size & -head_size);
  const float norm = 1 / sqrtf(order);

  for (i64 i = 0; i < head_size; i += LANES) {
    vec_f32 x = load_partial(head + i, head_size - i, 0) * norm;
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      if (distance < order) x = butterfly_in_vector(x, distance);
    }
    store_partial(head + i, x, head_size - i);
  }

  for (i64 distance = LANES; distance < order; distance *= 2) {
    for (i64 i = 0; i < head_size; i += LANES) {
      if (i & distance) continue;
      const vec_f32 first = load(head + i);
      const vec_f32 second = load(head + i + distance);
      store(head + i, first + second);
      store(head + i + distance, first - second);
    }
  }
}

// Rounds each lane to the nearest integer, which must fit in 16 bits, and stores the LANES integers.
INLINE void store_rounded_i16(int16_t *destination, vec_f32 x) {
#if LANES == 8
  const __m256i wide = _mm256_cvtps_epi32(x);
  const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storeu_si128((void *)destination, narrow);
#else
  typedef int16_t narrow_vector __attribute__((vector_size(2 * LANES)));
  const narrow_vector narrow = __builtin_convertvector((vec_i32)(x + ROUNDING_MAGIC), narrow_vector);
  memcpy(destination, &narrow, sizeof narrow);
#endif
}

// Writes codes from -max_code to max_code, and then zeros up to a whole vector. Returns the codes' scale, which is NaN
// if the head is not finite.
INLINE float quantize_head(const float *head, i64 head_size, int max_code, int16_t *codes) {
  vec_f32 peaks = splat(SMALLEST_PEAK);
  vec_i32 is_not_finite = {0};
  for (i64 i = 0; i < head_size; i += LANES) {
    const vec_f32 magnitudes = (vec_f32)((vec_i32)load_partial(head + i, head_size - i, 0) & INT32_MAX);
    peaks = maximum(magnitudes, peaks);
    is_not_finite |= ~(magnitudes < INFINITY);
  }
  const float peak = reduce_max(peaks);

  const float inverse_scale = max_code / peak;
  for (i64 i = 0; i < head_size; i += LANES) {
    store_rounded_i16(codes + i, load_partial(head + i, head_size - i, 0) * inverse_scale);
  }
  return any_lane(is_not_finite) ? NAN : peak / max_code;
}
