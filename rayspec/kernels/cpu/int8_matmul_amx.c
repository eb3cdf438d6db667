// Multiplies staged groups by int8 activations with AMX. int8_matmul.h explains the arithmetic.
//
// Each group has its own scales, so its integer sums must leave AMX's registers, to be scaled by vector instructions.
// A "span" is the inputs that share a scale: a group, or half of one. AMX works one span ahead of the scaling, so that
// neither waits for the other.
#include "int8_matmul.h"

#if WITH_AMX
typedef vec_i32 SpanProducts[AMX_ROWS][2];

// Registers 0 and 1 hold the sums, register 2 the activations, and registers 3 and 4 the weights.
void configure_amx_for_groups(int type) {
  const int num_steps = has_half_groups(type) ? HALF_GROUP_STEPS : GROUP_STEPS;
  const AmxConfig config = {
      .palette = 1,
      .row_bytes = {VECTOR_BYTES, VECTOR_BYTES, num_steps * STEP_INPUTS, VECTOR_BYTES, VECTOR_BYTES},
      .num_rows = {AMX_ROWS, AMX_ROWS, AMX_ROWS, num_steps, num_steps},
  };
  amx_load_config(&config);
}

INLINE void multiply_span(const StagedGroup *weights, const Int8Group *x, int half, SpanProducts products) {
  const int first_step = half * HALF_GROUP_STEPS;
  _tile_zero(0);
  _tile_zero(1);
  amx_load(2, x->codes + first_step * STEP_INPUTS, sizeof *x);
  amx_load(3, &weights->codes[first_step][0], sizeof *weights->codes);
  amx_dot_i8_u8(0, 2, 3);
  amx_load(4, &weights->codes[first_step][1], sizeof *weights->codes);
  amx_dot_i8_u8(1, 2, 4);
  amx_store(0, &products[0][0], sizeof *products);
  amx_store(1, &products[0][1], sizeof *products);
}

INLINE void scale_span(const int with_offsets, const Int8Tile *tile, i64 group, int half, SpanProducts products) {
  const Int8Group *x = tile->x + group * tile->num_rows;
  for (i64 row = 0; row < tile->num_rows; row++) {
    UNROLL for (int v = 0; v < 2; v++) {
      const vec_i32 lowered = products[row][v] + x[row].starts[half];
      vec_f32 *sum = &tile->sums[row][v];
      *sum = add_scaled(with_offsets, *sum, lowered, tile->staged + group, half, v, &x[row]);
    }
  }
}

INLINE void multiply_tile(const int num_halves, const int with_offsets, Int8Tile *tile) {
  const i64 num_spans = tile->num_groups * num_halves;
  SpanProducts products[2];
  for (i64 next = 0; next <= num_spans; next++) {
    if (next < num_spans) {
      const i64 group = next / num_halves;
      const int half = next % num_halves;
      if (half == 0) prefetch_for_group(&tile->pacer);
      multiply_span(tile->staged + group, tile->x + group * tile->num_rows, half, products[next % 2]);
    }
    if (next > 0) {
      const i64 span = next - 1;
      scale_span(with_offsets, tile, span / num_halves, span % num_halves, products[span % 2]);
    }
  }
}

void multiply_int8_tile_with_amx(int type, Int8Tile *tile) {
  if (has_half_groups(type)) return multiply_tile(2, /* with_offsets */ 0, tile);
  if (has_offsets(type)) return multiply_tile(1, /* with_offsets */ 1, tile);
  multiply_tile(1, /* with_offsets */ 0, tile);
}
#else
void configure_amx_for_groups(int type) { __builtin_trap(); }
void multiply_int8_tile_with_amx(int type, Int8Tile *tile) { __builtin_trap(); }
#endif
