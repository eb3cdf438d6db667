// Computes out = x @ weight^T + bias, for a weight of a block type and float32 activations.
//
// Each output is a single chain of fused multiply-adds in the order of the stored columns, as in matmul.c.
#include "quant_blocks.h"

#define TILE_ROWS 4

// Adds one group's products to the sums of a tile's rows. `x` has those rows' activations, from the group's first on.
INLINE void multiply_group(const int num_rows, vec_f32 weights[GROUP_INPUTS][2], const float *x, i64 row_stride,
                           vec_f32 sums[][2]) {
  vec_f32 chains[TILE_ROWS][2];
  memcpy(chains, sums, num_rows * sizeof *sums);
  for (int input = 0; input < GROUP_INPUTS; input++) {
    UNROLL for (int row = 0; row < num_rows; row++) {
      const vec_f32 activation = splat(x[row * row_stride + input]);
      chains[row][0] = fmadd(activation, weights[input][0], chains[row][0]);
      chains[row][1] = fmadd(activation, weights[input][1], chains[row][1]);
    }
  }
  memcpy(sums, chains, num_rows * sizeof *sums);
}

// In `context`, x has one column for each of the weight's stored columns.
static void multiply_panel(const void *context, i64 panel) {
  const LinearArgs *args = context;
  const Weight *weight = &args->weight;
  const i64 width = weight->num_steps;
  vec_f32(*sums)[2] = scratch(SCRATCH_ITEM, args->num_rows * sizeof *sums);
  memset(sums, 0, args->num_rows * sizeof *sums);

  BlockReader reader = block_reader_at(weight, panel);
  for (i64 column = 0; column < width; column += GROUP_INPUTS) {
    StagedGroup group;
    stage_groups(weight, &reader, 1, &group);
    vec_f32 weights[GROUP_INPUTS][2];
    for (int input = 0; input < GROUP_INPUTS; input++) {
      UNROLL for (int v = 0; v < 2; v++) weights[input][v] = dequantise(weight->type, &group, input, v);
    }

    const float *x = args->x + column;
    i64 row = 0;
    for (; row + TILE_ROWS <= args->num_rows; row += TILE_ROWS) {
      multiply_group(TILE_ROWS, weights, x + row * width, width, sums + row);
    }
    for (; row < args->num_rows; row++) multiply_group(1, weights, x + row * width, width, sums + row);
  }
  write_sums(args, panel, 0, args->num_rows, sums);
}

void quant_block_linear_in_f32(const LinearArgs *args) {
  const Weight *weight = &args->weight;
  LinearArgs ordered = *args;
  if (weight->order) {
    float *x = scratch(SCRATCH_KERNEL, args->num_rows * weight->num_steps * sizeof(float));
    for (i64 row = 0; row < args->num_rows; row++) {
      gather_columns(weight, args->x + row * weight->inputs, 0, weight->num_steps, x + row * weight->num_steps);
    }
    ordered.x = x;
  }
  parallel_for(multiply_panel, &ordered, num_panels(weight->outputs), linear_work(args));
}
