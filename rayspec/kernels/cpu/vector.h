// Vector types and arithmetic for AVX-512, AVX2 and everything else.
//
// Every kernel vectorises across independent outputs, or reduces over GROUP fixed lanes, so a result
// never depends on the vector width, the other rows or the thread count. The build turns
// floating-point contraction off: a fused multiply-add happens only where `fused` is written.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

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

#define INT8_GROUP (WITH_AMX ? 4 : 2)  // the 8-bit weights of one output that are multiplied together
#define GROUP 16
#define GROUP_VECTORS (GROUP / LANES)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLL _Pragma("GCC unroll 1")

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

// INT8 is a drafter's. The four after it have a scale for each group of inputs. For the last two, see stretches.h.
enum Storage { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FP4, GROUPED_INT8, FP8, UNPACKED, PACKED };

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 element_size(int storage) { return storage == FLOAT32 ? 4 : storage == INT8 ? INT8_GROUP : 2; }

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats choose(ints mask, floats yes, floats no) {
  return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// The second, unless the first is greater. So a NaN in the first is passed over.
INLINE floats maximum(floats a, floats b) {
#if LANES == 16
  return _mm512_max_ps(a, b);
#elif LANES == 8
  return _mm256_max_ps(a, b);
#else
  return choose(a > b, a, b);
#endif
}

INLINE int any(ints mask) {
#if LANES == 16
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif LANES == 8
  return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

INLINE ints lane_numbers(void) {
  ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

INLINE floats load(const void *from) {
  floats x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(void *to, floats x) { memcpy(to, &x, sizeof x); }

// Loads the first `count` lanes from memory, and sets the others to `fill`. Any count is allowed.
INLINE floats load_some(const float *from, i64 count, float fill) {
  if (count >= LANES) return load(from);
  float lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

INLINE void store_some(float *to, floats x, i64 count) {
  if (count >= LANES) store(to, x);
  else if (count > 0) {
    float lanes[LANES];
    store(lanes, x);
    memcpy(to, lanes, count * sizeof(float));
  }
}

INLINE floats fused(floats a, floats b, floats c) {
#if LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// `fused`, kept in the sum's own register. With all 16 in use, the compiler would move sums about and spill them.
INLINE floats accumulate(floats sum, floats a, floats b) {
#if LANES == 8
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fused(a, b, sum);
#endif
}

INLINE floats load_halves(const void *from) {
#if LANES == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif LANES == 8
  return _mm256_cvtph_ps(_mm_loadu_si128(from));
#else
  // Shifted into place, a finite half is the same number times 2^-112.
  words bits;
  for (int i = 0; i < LANES; i++) bits[i] = ((const uint16_t *)from)[i];
  return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

INLINE ints load_bytes(const void *from) {
#if LANES == 16
  return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif LANES == 8
  return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
  ints wide;
  for (int i = 0; i < LANES; i++) wide[i] = ((const int8_t *)from)[i];
  return wide;
#endif
}

INLINE shorts load_byte_pairs(const void *from) {
#if LANES == 16
  return (shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
#elif LANES == 8
  return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#else
  shorts wide;
  for (int i = 0; i < 2 * LANES; i++) wide[i] = ((const int8_t *)from)[i];
  return wide;
#endif
}

// Multiplies 16-bit integers, and adds each two neighbouring products to their 32-bit lane of the sum.
INLINE ints accumulate_pairs(ints sum, shorts a, shorts b) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif LANES == 16
  return sum + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
#else
  for (int i = 0; i < LANES; i++) sum[i] += a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sum;
#endif
}

// Converts to float16, rounding to nearest even. Saturates, so that the KV cache never holds an infinity.
INLINE uint16_t to_half(float x) {
  x = x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x;
#if LANES > 4
  return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  uint16_t sign = signbit(x) ? 0x8000 : 0;
  x = fabsf(x);
  if (x < 0x1p-14f) return sign | (uint16_t)lrintf(x * 0x1p24f);
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  bits += 0xfff + (bits >> 13 & 1);
  return sign | (uint16_t)((bits >> 13) - (112 << 10));
#endif
}

INLINE void store_halves(uint16_t *to, floats x) {
  x = choose(x > 65504.0f, splat(65504.0f), choose(x < -65504.0f, splat(-65504.0f), x));
#if LANES == 16
  _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif LANES == 8
  _mm_storeu_si128((void *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < LANES; i++) to[i] = to_half(x[i]);
#endif
}

INLINE float group_sum(const floats sums[GROUP_VECTORS]) {
  float lanes[GROUP];
  memcpy(lanes, sums, sizeof lanes);
  for (int width = GROUP / 2; width; width /= 2)
    for (int i = 0; i < width; i++) lanes[i] += lanes[i + width];
  return lanes[0];
}

INLINE float lane_maximum(floats x) {
  float lanes[LANES];
  store(lanes, x);
  UNROLL for (int width = LANES / 2; width; width /= 2)
    UNROLL for (int i = 0; i < width; i++) lanes[i] = lanes[i + width] > lanes[i] ? lanes[i + width] : lanes[i];
  return lanes[0];
}

// e^x to about one part in 10^7. Zero below -70, which keeps slow subnormals out of later products.
INLINE floats exponential(floats x) {
  ints vanishes = x < -70.0f;
  x = choose(x > 88.0f, splat(88.0f), choose(vanishes, splat(0), x));
  floats shifted = fused(x, splat(1.44269504f), splat(0x1.8p23f));  // leaves round(x / ln 2) in the low bits
  floats twos = shifted - 0x1.8p23f;
  floats rest = fused(twos, splat(2.12194440e-4f), fused(twos, splat(-0.693359375f), x));
  static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  floats series = splat(1.0f / 5040);
  UNROLL for (int i = 0; i < 7; i++) series = fused(series, rest, splat(taylor[i]));
  return choose(vanishes, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }

// cap * tanh(x / cap)
INLINE floats capped(floats x, float cap) { return cap - 2 * cap / (1 + exponential(x * (2 / cap))); }
