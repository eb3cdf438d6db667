// Vector types and arithmetic for AVX-512, for AVX2 and for every other CPU.
//
// A result never depends on the vector width, the other rows or the number of threads. To ensure that, every kernel
// either vectorises across independent outputs, or reduces over a fixed number of lanes (REDUCTION_LANES). The build
// turns floating-point contraction off, so a fused multiply-add happens only where the code calls `fmadd`.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

// LANES is the number of floats in a vector.
#if defined(__AVX512F__) && defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

#if LANES == 16 && defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
#define WITH_AMX 1
#else
#define WITH_AMX 0
#endif

#if LANES > 4 || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
#define WITH_FMA 1
#else
#define WITH_FMA 0
#endif

#define VECTOR_BYTES (4 * LANES)
#define CACHE_LINE 64

// A sum along a row keeps 16 partial sums on every CPU. They fill one AVX-512 vector, or two AVX2 vectors.
#define REDUCTION_LANES 16
#define REDUCTION_VECTORS (REDUCTION_LANES / LANES)

#define INLINE static inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

// A kernel keeps its sums in registers only if its tile size is a constant. This lists the cases of a `switch` that
// calls a copy of the kernel for each size.
#define FOR_EACH_TILE_SIZE(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)

typedef int64_t i64;

// A cast between these vector types keeps the bits. `to_f32` converts the values.
typedef float vec_f32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vec_i32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vec_u32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vec_i16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vec_u16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vec_i8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vec_u8 __attribute__((vector_size(VECTOR_BYTES)));

INLINE i64 min64(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max64(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// Starts to fetch a cache line for reading, into the L2 cache.
#define prefetch_l2(address) __builtin_prefetch(address, 0, 2)

// ---- Lanes ----

INLINE vec_f32 splat(float x) { return x - (vec_f32){0}; }
INLINE vec_f32 to_f32(vec_i32 x) { return __builtin_convertvector(x, vec_f32); }

// Takes each lane from `if_set` or from `if_clear`. A lane of the mask has all of its bits set, or none.
INLINE vec_f32 where(vec_i32 mask, vec_f32 if_set, vec_f32 if_clear) {
  return (vec_f32)((mask & (vec_i32)if_set) | (~mask & (vec_i32)if_clear));
}

// Returns `b` in each lane, unless `a` is greater. So a NaN in `a` is ignored.
INLINE vec_f32 maximum(vec_f32 a, vec_f32 b) {
#if LANES == 16
  return _mm512_max_ps(a, b);
#elif LANES == 8
  return _mm256_max_ps(a, b);
#else
  return where(a > b, a, b);
#endif
}

INLINE int any_lane(vec_i32 mask) {
#if LANES == 16
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif LANES == 8
  return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

INLINE vec_i32 lane_indices(void) {
  vec_i32 indices;
  for (int i = 0; i < LANES; i++) indices[i] = i;
  return indices;
}

// ---- Loads and stores ----

INLINE vec_f32 load(const void *source) {
  vec_f32 x;
  memcpy(&x, source, sizeof x);
  return x;
}

INLINE void store(void *destination, vec_f32 x) { memcpy(destination, &x, sizeof x); }

// Loads the first `count` lanes from memory, and sets the other lanes to `fill`. Any count is allowed.
INLINE vec_f32 load_partial(const float *source, i64 count, float fill) {
  if (count >= LANES) return load(source);

  float lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = i < count ? source[i] : fill;
  return load(lanes);
}

// Stores the first `count` lanes. Any count is allowed.
INLINE void store_partial(float *destination, vec_f32 x, i64 count) {
  if (count >= LANES) {
    store(destination, x);
  } else if (count > 0) {
    float lanes[LANES];
    store(lanes, x);
    memcpy(destination, lanes, count * sizeof(float));
  }
}

// Loads LANES finite float16 numbers.
INLINE vec_f32 load_f16(const void *source) {
#if LANES == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256(source));
#elif LANES == 8
  return _mm256_cvtph_ps(_mm_loadu_si128(source));
#else
  vec_u32 bits;
  for (int i = 0; i < LANES; i++) bits[i] = ((const uint16_t *)source)[i];

  // With its fields shifted to a float32's places, a finite float16 is the same number times 2^-112.
  const vec_u32 sign = (bits & 0x8000) << 16;
  const vec_u32 magnitude = (bits & 0x7fff) << 13;
  return (vec_f32)(sign | magnitude) * 0x1p112f;
#endif
}

// Loads LANES bfloat16 numbers.
INLINE vec_f32 load_bf16(const void *source) {
#if LANES == 16
  const vec_u32 bits = (vec_u32)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source));
#elif LANES == 8
  const vec_u32 bits = (vec_u32)_mm256_cvtepu16_epi32(_mm_loadu_si128(source));
#else
  vec_u32 bits;
  for (int i = 0; i < LANES; i++) bits[i] = ((const uint16_t *)source)[i];
#endif
  return (vec_f32)(bits << 16);
}

// Loads LANES signed bytes as 32-bit integers.
INLINE vec_i32 load_i8_as_i32(const void *source) {
#if LANES == 16
  return (vec_i32)_mm512_cvtepi8_epi32(_mm_loadu_si128(source));
#elif LANES == 8
  return (vec_i32)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source));
#else
  vec_i32 wide;
  for (int i = 0; i < LANES; i++) wide[i] = ((const int8_t *)source)[i];
  return wide;
#endif
}

// Loads 2 * LANES signed bytes as 16-bit integers.
INLINE vec_i16 load_i8_as_i16(const void *source) {
#if LANES == 16
  return (vec_i16)_mm512_cvtepi8_epi16(_mm256_loadu_si256(source));
#elif LANES == 8
  return (vec_i16)_mm256_cvtepi8_epi16(_mm_loadu_si128(source));
#else
  vec_i16 wide;
  for (int i = 0; i < 2 * LANES; i++) wide[i] = ((const int8_t *)source)[i];
  return wide;
#endif
}

#define F16_MAX 65504.0f

// Converts to float16, rounding to nearest even. It saturates, so that the KV cache never holds an infinity.
INLINE uint16_t to_f16(float x) {
  if (x > F16_MAX) x = F16_MAX;
  else if (x < -F16_MAX) x = -F16_MAX;
#if LANES > 4
  return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const uint16_t sign = signbit(x) ? 0x8000 : 0;
  x = fabsf(x);
  const int is_subnormal = x < 0x1p-14f;
  if (is_subnormal) return sign | (uint16_t)lrintf(x * 0x1p24f);

  // Round away the lowest 13 bits, and then change the exponent's bias from 127 to 15.
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  bits += 0xfff + (bits >> 13 & 1);
  return sign | (uint16_t)((bits >> 13) - (112 << 10));
#endif
}

// Stores a vector as `to_f16` would convert each of its lanes.
INLINE void store_f16(uint16_t *destination, vec_f32 x) {
  const vec_f32 raised = where(x < -F16_MAX, splat(-F16_MAX), x);
  const vec_f32 clamped = where(x > F16_MAX, splat(F16_MAX), raised);
#if LANES == 16
  _mm256_storeu_si256((void *)destination, _mm512_cvtps_ph(clamped, _MM_FROUND_TO_NEAREST_INT));
#elif LANES == 8
  _mm_storeu_si128((void *)destination, _mm256_cvtps_ph(clamped, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < LANES; i++) destination[i] = to_f16(clamped[i]);
#endif
}

// ---- Products and sums ----

// Returns a * b + c, with one rounding on any CPU that has a fused multiply-add.
INLINE vec_f32 fmadd(vec_f32 a, vec_f32 b, vec_f32 c) {
#if LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif WITH_FMA
  for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Returns a * b + c with one rounding, even on a CPU that has no fused multiply-add.
INLINE vec_f32 exact_fmadd(vec_f32 a, vec_f32 b, vec_f32 c) {
#if WITH_FMA
  return fmadd(a, b, c);
#else
  // The product is exact as a double, but the sum may be rounded. Rounding it again, to a float, gives the right result
  // if the first rounding was to the neighbour whose last bit is set (Boldo and Melquiond, 2008).
  for (int i = 0; i < LANES; i++) {
    const double product = (double)a[i] * b[i];
    double sum = product + c[i];
    const double part_of_c = sum - product;
    const double error = (product - (sum - part_of_c)) + (c[i] - part_of_c);

    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    const int has_grown = error * sum < 0;
    const int has_shrunk = error * sum > 0;
    bits = (bits - has_grown) | has_grown | has_shrunk;
    memcpy(&sum, &bits, sizeof sum);
    c[i] = sum;
  }
  return c;
#endif
}

// Returns fmadd(a, b, sum), and keeps the result in the sum's own register. When a tile uses all 16 of AVX2's
// registers, the compiler would otherwise move the sums about and spill them.
INLINE vec_f32 accumulate(vec_f32 sum, vec_f32 a, vec_f32 b) {
#if LANES == 8
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fmadd(a, b, sum);
#endif
}

// Multiplies 16-bit integers, and adds each two neighbouring products to their 32-bit lane of the sum.
INLINE vec_i32 accumulate_i16_pairs(vec_i32 sum, vec_i16 a, vec_i16 b) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif LANES == 16
  return sum + (vec_i32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
  vec_i32 products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
#else
  for (int i = 0; i < LANES; i++) sum[i] += a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sum;
#endif
}

// Adds up REDUCTION_LANES partial sums, in an order that does not depend on the vector width.
INLINE float reduce_sum(const vec_f32 sums[REDUCTION_VECTORS]) {
  float lanes[REDUCTION_LANES];
  memcpy(lanes, sums, sizeof lanes);
  for (int width = REDUCTION_LANES / 2; width; width /= 2) {
    for (int i = 0; i < width; i++) lanes[i] += lanes[i + width];
  }
  return lanes[0];
}

INLINE float reduce_max(vec_f32 x) {
  float lanes[LANES];
  store(lanes, x);
  UNROLL for (int width = LANES / 2; width; width /= 2) {
    UNROLL for (int i = 0; i < width; i++) {
      const float other = lanes[i + width];
      lanes[i] = other > lanes[i] ? other : lanes[i];
    }
  }
  return lanes[0];
}

// ---- Functions ----

// Adding this number to a small float rounds it to an integer, and leaves that integer in the lowest bits.
#define ROUNDING_MAGIC 0x1.8p23f

// Numbers with a smaller peak than this are quantised as if they had this peak, so that their scale can be inverted.
#define SMALLEST_PEAK 1e-30f

// Returns e^x, to about one part in 10^7. Below -70 it returns zero, which keeps slow subnormal numbers out of later
// products.
INLINE vec_f32 exponential(vec_f32 x) {
  const vec_i32 underflows = x < -70.0f;
  x = where(x > 88.0f, splat(88.0f), where(underflows, splat(0), x));

  // Split x into n * ln(2) + remainder. ln(2) is subtracted in two parts, of which the first multiplies exactly.
  const vec_f32 n_in_low_bits = fmadd(x, splat(1.44269504f), splat(ROUNDING_MAGIC));
  const vec_f32 n = n_in_low_bits - ROUNDING_MAGIC;
  const vec_f32 coarse_remainder = fmadd(n, splat(-0.693359375f), x);
  const vec_f32 remainder = fmadd(n, splat(2.12194440e-4f), coarse_remainder);

  static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  vec_f32 series = splat(1.0f / 5040);
  UNROLL for (int i = 0; i < 7; i++) series = fmadd(series, remainder, splat(taylor[i]));

  const vec_f32 two_to_the_n = (vec_f32)(((vec_u32)n_in_low_bits + 127) << 23);
  return where(underflows, splat(0), series * two_to_the_n);
}

INLINE float scalar_exponential(float x) { return exponential(splat(x))[0]; }

INLINE vec_f32 sigmoid(vec_f32 x) { return 1 / (1 + exponential(-x)); }

// Returns cap * tanh(x / cap).
INLINE vec_f32 soft_cap(vec_f32 x, float cap) { return cap - 2 * cap / (1 + exponential(x * (2 / cap))); }
