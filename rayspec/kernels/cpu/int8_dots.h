// Multiplies one group of weights by int8 activations, with vector instructions. int8_matmul.h explains the arithmetic.
#pragma once
#include "block_reader.h"
#include "int8_matmul.h"

// Repeats a statement for each `row` of the tile, and for each of the row's two vectors `v`.
#define FOR_EACH_SUM UNROLL for (int row = 0; row < num_rows; row++) UNROLL for (int v = 0; v < 2; v++)

// Unrolling the loop over a group's halves was measured to be faster with AVX2.
#if LANES == 8
#define UNROLL_HALVES UNROLL
#else
#define UNROLL_HALVES NO_UNROLL
#endif

// Multiplies unsigned bytes by signed bytes, and adds each two neighbouring products.
INLINE vec_i16 multiply_byte_pairs(vec_u8 a, vec_i8 b) {
#if LANES == 16
  return (vec_i16)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
  return (vec_i16)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  const vec_i16 even_products = (vec_i16)((vec_u16)a & 0xff) * ((vec_i16)((vec_u16)b << 8) >> 8);
  const vec_i16 odd_products = (vec_i16)((vec_u16)a >> 8) * ((vec_i16)b >> 8);
  return even_products + odd_products;
#endif
}

// Adds each two neighbouring 16-bit integers.
INLINE vec_i32 widen_pairs(vec_i16 x) {
#if LANES == 16
  return (vec_i32)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif LANES == 8
  return (vec_i32)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return ((vec_i32)((vec_u32)x << 16) >> 16) + ((vec_i32)x >> 16);
#endif
}

// Negates the bytes of `x` where `signs` is negative. A byte whose sign is zero may also become zero.
INLINE vec_i8 apply_signs(vec_i8 x, vec_i8 signs) {
#if LANES == 8
  return (vec_i8)_mm256_sign_epi8((__m256i)x, (__m256i)signs);
#else
  const vec_u8 is_negative = (vec_u8)(signs < 0);
  return (vec_i8)(((vec_u8)x ^ is_negative) - is_negative);
#endif
}

// Adds one step's products to a sum. With DOT_16_BITS, the sum has 16-bit lanes.
INLINE vec_i32 add_step(const int method, vec_i32 sum, vec_u8 weights, vec_i8 activations) {
#ifdef VNNI_INSTRUCTION
  __asm__(VNNI_INSTRUCTION " %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
  return sum;
#else
  if (method == DOT_16_BITS) return (vec_i32)((vec_u16)sum + (vec_u16)multiply_byte_pairs(weights, activations));
  if (method == DOT_SIGNED) {
    const vec_i8 lowered = (vec_i8)(weights ^ 0x80);
    weights = (vec_u8)apply_signs(lowered, lowered);
    activations = apply_signs(activations, lowered);
  }
  return sum + widen_pairs(multiply_byte_pairs(weights, activations));
#endif
}

// Keeps a vector in a register at this point, so that the compiler follows the order of the source.
INLINE void pin(vec_i32 *x) {
#if LANES > 4
  __asm__ volatile("" : "+v"(*x));
#endif
}

// A kernel takes its codes either from a staged group, or from the packed codes of a type that is a constant.
#define STAGED (-1)

typedef struct {
  int type;  // This is STAGED, or the type of the packed codes.
  const char *packed;
  const StagedGroup *staged;  // The scales and the offsets are always here.
} GroupWeights;

// With only 16 registers, the compiler would load the weights' codes again for each row, unless they are pinned.
INLINE vec_u8 load_codes(GroupWeights weights, int step, int v) {
  vec_i32 codes;
  if (weights.type == STAGED) codes = (vec_i32)weights.staged->codes[step][v];
  else codes = (vec_i32)unpack_codes(weights.type, weights.packed, step, v);
  if (LANES == 8) pin(&codes);
  return (vec_u8)codes;
}

// Adds the products of one group, or of one half of it, to the tile's sums. The first four parameters are constants.
INLINE void multiply_steps(const int method, const int num_steps, const int with_offsets, const int num_rows, int half,
                           GroupWeights weights, const Int8Group *x, vec_f32 sums[][2]) {
  vec_i32 products[INT8_TILE_ROWS][2];
  FOR_EACH_SUM {
    products[row][v] = (vec_i32){0};
    if (method != DOT_SIGNED && !with_offsets) products[row][v] += x[row].starts[half];
  }

  UNROLL for (int i = 0; i < num_steps; i++) {
    const int step = half * num_steps + i;
    const vec_u8 codes[2] = {load_codes(weights, step, 0), load_codes(weights, step, 1)};
    FOR_EACH_SUM {
      const vec_i8 activations = (vec_i8)((vec_i32){0} + ((const int32_t *)x[row].codes)[step]);
      products[row][v] = add_step(method, products[row][v], codes[v], activations);
      pin(&products[row][v]);
    }
  }

  FOR_EACH_SUM {
    if (method == DOT_16_BITS) products[row][v] = widen_pairs((vec_i16)products[row][v]);
    sums[row][v] = add_scaled(with_offsets, sums[row][v], products[row][v], weights.staged, half, v, &x[row]);
  }
}
