// What the kernels share that multiply a weight of a block type by int8 activations.
//
// A row's activations are rounded in groups of 32, each with its own scale. The sum of a group's integer products is
// exact, in any order and with any instruction. It is then added to the output with three floating-point operations:
//
//   term   = the integer sum * the weights' scale
//   term   = the weights' offset * the sum of the activations' codes + term       only if the type has offsets
//   output = term * the activations' scale + output
//
// The last two are fused multiply-adds, and the groups are added in order. A type with a scale for each half of a
// group adds each half in this way. So a row has the same bits in any batch, and on any CPU.
#pragma once
#include "amx.h"
#include "quant_blocks.h"

// The most groups that are staged at a time. They stay in the L1 cache while the activations stream past them.
#define MAX_STAGED_GROUPS 16

#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI_INSTRUCTION "vpdpbusd"
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI_INSTRUCTION "%{vex%} vpdpbusd"
#endif

// VNNI adds four products of bytes to a 32-bit lane. Without it, a step's first two products go to one 16-bit lane,
// and its last two go to the next. So the method depends on how large the weight's numbers can be.
enum DotMethod {
  DOT_VNNI,
  DOT_16_BITS,    // The numbers are so small that a 16-bit lane holds its final sum. It may wrap around on the way.
  DOT_EACH_STEP,  // Each step's sums are widened. This is for the 5-bit types with minimums.
  DOT_SIGNED,     // Codes of 8 bits are lowered by 128, and their signs are moved onto the activations.
};

INLINE int dot_method(int type) {
#ifdef VNNI_INSTRUCTION
  return DOT_VNNI;
#else
  const i64 largest_number = max64(zero_code(type), WEIGHT_TRAITS[type].max_code - zero_code(type));
  const i64 products_per_lane = has_half_groups(type) ? GROUP_INPUTS / 4 : GROUP_INPUTS / 2;
  if (largest_number * INT8_MAX * products_per_lane <= INT16_MAX) return DOT_16_BITS;
  return zero_code(type) == 128 ? DOT_SIGNED : DOT_EACH_STEP;
#endif
}

// One group of one row's activations. An activation is code * scale.
typedef struct {
  int8_t codes[GROUP_INPUTS];
  float scale;
  float sum;  // The sum of the codes.
  // Staged weights are raised by their type's zero code. An integer sum that starts from this number makes up for
  // that. A type with a scale for each half of a group has one start for each half. With DOT_16_BITS, a start
  // holds the starts of two 16-bit lanes.
  int32_t starts[2];
} Int8Group;

// A pacer keeps memory busy at an even rate, by prefetching a few lines of weights for each group that is multiplied.
typedef struct {
  const char *next;
  i64 bytes_per_group;
} PrefetchPacer;

INLINE void prefetch_for_group(PrefetchPacer *pacer) {
  for (i64 offset = 0; offset < pacer->bytes_per_group; offset += CACHE_LINE) prefetch_l2(pacer->next + offset);
  pacer->next += pacer->bytes_per_group;
}

// A tile is some rows of activations, with the staged groups that they are multiplied by.
typedef struct {
  const StagedGroup *staged;  // [num_groups]
  const Int8Group *x;         // [num_groups, num_rows]
  vec_f32 (*sums)[2];         // [num_rows, 2]
  i64 num_groups;
  i64 num_rows;
  PrefetchPacer pacer;
} Int8Tile;

// Returns `sum` with one group's products added, or one half's. `products` has the integer sums.
INLINE vec_f32 add_scaled(const int with_offsets, vec_f32 sum, vec_i32 products, const StagedGroup *weights, int half,
                          int v, const Int8Group *x) {
  vec_f32 term = to_f32(products) * weights->scales[half][v];
  if (with_offsets) term = exact_fmadd(weights->offsets[v], splat(x->sum), term);
  return exact_fmadd(term, splat(x->scale), sum);
}

// These are the most rows in a tile for the vector kernels, whose integer sums must all stay in registers.
#define INT8_TILE_ROWS (LANES == 16 ? 6 : 5)

// Each of these adds a tile's products to the tile's sums, and moves the tile's pacer on.
void multiply_int8_tile_with_vectors(int type, Int8Tile *tile);
void multiply_int8_tile_with_amx(int type, Int8Tile *tile);

// The portable form of the next kernel would take as long to compile as all the other kernels together.
#define WITH_UNSTAGED_KERNEL (LANES > 4)

// Writes the sums of a tile's rows with a whole panel, and moves the tile's pacer on. The tile has no staged groups.
void multiply_int8_tile_unstaged(const Weight *weight, i64 panel, Int8Tile *tile);

// Gives AMX's registers the shapes that `multiply_int8_tile_with_amx` needs for this type.
void configure_amx_for_groups(int type);
