// Multiplies a panel by int8 activations without staging it: each step's codes are unpacked in registers.
//
// With AVX2, staging costs about as much as multiplying two rows.
// So this kernel is the faster one for a draft's few rows.
#include "int8_dots.h"

// The first two parameters are constants.
INLINE void multiply_rows(const int type, const int num_rows, const Weight *weight, i64 panel, Int8Tile *tile) {
  const int num_halves = 1 + has_half_groups(type);

  // Local copies can stay in registers.
  const Weight local_weight = *weight;
  Int8Tile local = *tile;
  BlockReader reader = block_reader_at(weight, panel);
  vec_f32 sums[INT8_TILE_ROWS][2];
  FOR_EACH_SUM sums[row][v] = splat(0);

  for (i64 group = 0; group < local.num_groups; group++) {
    prefetch_for_group(&local.pacer);
    StagedGroup factors;
    const char *packed = read_group(type, &local_weight, &reader, &factors);
    const GroupWeights weights = {.type = type, .packed = packed, .staged = &factors};
    const Int8Group *x = local.x + group * num_rows;
    UNROLL for (int half = 0; half < num_halves; half++) {
      multiply_steps(dot_method(type), GROUP_STEPS / num_halves, has_offsets(type), num_rows, half, weights, x, sums);
    }
  }

  FOR_EACH_SUM local.sums[row][v] = sums[row][v];
  tile->pacer = local.pacer;
}

// Each type has a function of its own, which calls the copy of the loops that has the number of rows as a constant.
#define TILE_CASE(size)                                                    \
  case size:                                                               \
    if (!WITH_UNSTAGED_KERNEL || size > INT8_TILE_ROWS) break;             \
    multiply_rows(type, min64(size, INT8_TILE_ROWS), weight, panel, tile); \
    break;

#define DEFINE_KERNEL(TYPE)                                                                \
  static NO_INLINE void multiply_##TYPE(const Weight *weight, i64 panel, Int8Tile *tile) { \
    const int type = TYPE;                                                                 \
    switch (tile->num_rows) { FOR_EACH_TILE_SIZE(TILE_CASE) }                              \
  }
FOR_EACH_BLOCK_TYPE(DEFINE_KERNEL)

void multiply_int8_tile_unstaged(const Weight *weight, i64 panel, Int8Tile *tile) {
#define TYPE_CASE(TYPE) \
  case TYPE:            \
    return multiply_##TYPE(weight, panel, tile);

  switch (weight->type) { FOR_EACH_BLOCK_TYPE(TYPE_CASE) }
}
