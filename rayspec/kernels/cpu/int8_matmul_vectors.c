// Multiplies staged groups by int8 activations with vector instructions. int8_matmul.h explains the arithmetic.
#include "int8_dots.h"

INLINE void multiply_rows(const int method, const int num_halves, const int with_offsets, const int num_rows,
                          Int8Tile *tile) {
  // Local copies can stay in registers.
  Int8Tile local = *tile;
  vec_f32 sums[INT8_TILE_ROWS][2];
  FOR_EACH_SUM sums[row][v] = local.sums[row][v];

  for (i64 group = 0; group < local.num_groups; group++) {
    prefetch_for_group(&local.pacer);
    UNROLL_HALVES for (int half = 0; half < num_halves; half++) {
      const Int8Group *x = local.x + group * num_rows;
      const GroupWeights weights = {.type = STAGED, .staged = local.staged + group};
      multiply_steps(method, GROUP_STEPS / num_halves, with_offsets, num_rows, half, weights, x, sums);
    }
  }

  FOR_EACH_SUM local.sums[row][v] = sums[row][v];
  tile->pacer = local.pacer;
}

// Calls the copy of the loops that has the tile's number of rows as a constant.
INLINE void multiply_tile(const int method, const int num_halves, const int with_offsets, Int8Tile *tile) {
#define TILE_CASE(size)                                                                                      \
  case size:                                                                                                 \
    if (size <= INT8_TILE_ROWS) multiply_rows(method, num_halves, with_offsets, min64(size, INT8_TILE_ROWS), tile); \
    break;

  switch (tile->num_rows) { FOR_EACH_TILE_SIZE(TILE_CASE) }
}

void multiply_int8_tile_with_vectors(int type, Int8Tile *tile) {
#ifdef VNNI_INSTRUCTION
  if (has_half_groups(type)) return multiply_tile(DOT_VNNI, 2, /* with_offsets */ 0, tile);
  if (has_offsets(type)) return multiply_tile(DOT_VNNI, 1, /* with_offsets */ 1, tile);
  multiply_tile(DOT_VNNI, 1, /* with_offsets */ 0, tile);
#else
  if (dot_method(type) == DOT_SIGNED) return multiply_tile(DOT_SIGNED, 1, /* with_offsets */ 0, tile);
  if (dot_method(type) == DOT_EACH_STEP) return multiply_tile(DOT_EACH_STEP, 1, /* with_offsets */ 1, tile);
  if (has_half_groups(type)) return multiply_tile(DOT_16_BITS, 2, /* with_offsets */ 0, tile);
  if (has_offsets(type)) return multiply_tile(DOT_16_BITS, 1, /* with_offsets */ 1, tile);
  multiply_tile(DOT_16_BITS, 1, /* with_offsets */ 0, tile);
#endif
}
