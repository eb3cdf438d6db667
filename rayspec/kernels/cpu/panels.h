// How a weight is stored for the matmul: in panels, whose cache lines are spread over planes.
//
// A panel holds PANEL_WIDTH output channels, which is two vectors. Within a panel the input index is outermost. A step
// is one input's weights for all of the panel's channels, so the matmul loads a step and multiplies it by one
// activation. With a panel of 4 channels, a matrix w[output][input] would be stored in this order:
//
//            step 0             step 1
//   panel 0: w00 w10 w20 w30 | w01 w11 w21 w31 | ...
//   panel 1: w40 w50 w60 w70 | w41 w51 w61 w71 | ...
//
// A turn is the steps that fill a cache line, or one step if a step is longer. A panel's turns are dealt out to
// NUM_PLANES planes, which are far apart in memory. Each plane then goes on with its share of the next panel:
//
//   plane 0: panel 0 turn 0, panel 0 turn 4, ..., panel 1 turn 0, panel 1 turn 4, ...
//   plane 1: panel 0 turn 1, panel 0 turn 5, ..., panel 1 turn 1, panel 1 turn 5, ...
//
// So a thread reads several sequential streams at once, which the hardware prefetches faster than a single stream.
#pragma once
#include "pool.h"
#include "weight_types.h"

#define PANEL_WIDTH (2 * LANES)
#define NUM_PLANES 4

// A tile is the rows of activations that are multiplied by a panel together. Each row has two vectors of sums, and all
// of them must stay in registers.
#define MAX_TILE_ROWS (LANES == 16 ? 12 : 6)

// An integer dot product multiplies this many neighbouring inputs of one output channel at once.
#define INTEGER_DOT_INPUTS (WITH_AMX ? 4 : 2)

// The next two structs belong to weights that are packed in 12 bits. See k_blocks.h.
typedef struct {
  uint32_t first_outlier;  // The index at which the panel's list starts in `Weight.outliers`.
  uint32_t window;         // The lowest exponent of the panel's window, in its place among a bfloat16's bits.
} PanelHeader;

typedef struct {
  uint32_t index;  // The index among the panel's staged weights. END_OF_OUTLIERS ends the panel's list.
  uint32_t bits;
} Outlier;

#define END_OF_OUTLIERS UINT32_MAX

// A matrix [outputs, inputs]. A pointer is null if the weight has no such part.
typedef struct {
  const char *panels;
  const void *scales;          // [outputs], or [panels, groups, PANEL_WIDTH] for a grouped type.
  const float *bias;           // [outputs]
  const float *offsets;        // [panels, groups, PANEL_WIDTH]. A weight is exactly code * scale + offset.
  const int32_t *order;        // [num_steps]. The input that each step multiplies, or -1 for padding.
  const PanelHeader *headers;  // [panels]
  const Outlier *outliers;
  i64 type;
  i64 outputs;
  i64 inputs;
  i64 num_steps;   // The steps in each panel, which include any padding. For a block type, its stored columns.
  i64 group_size;  // For a block type, this is the size of a block.
  i64 plane_bytes;
  i64 scale_type;  // A block type's scales have this float type, unless they are exponents.
  i64 int8_activations;
} Weight;

typedef struct {
  Weight weight;
  const float *x;  // [num_rows, inputs]
  float *out;      // [num_rows, outputs]
  i64 num_rows;
} LinearArgs;

void linear(const LinearArgs *args);
void linear_in_k_tiles(const LinearArgs *args);
void channel_int8_linear_with_amx(const LinearArgs *args);
void quant_block_linear_in_f32(const LinearArgs *args);
void quant_block_linear_in_int8(const LinearArgs *args);
void read_k_block_row(const Weight *weight, i64 output, float *out);
void read_quant_block_row(const Weight *weight, i64 output, float *out);
i64 k_block_panel_bytes(int type, i64 inputs);
i64 quant_block_panel_bytes(const Weight *weight);

INLINE i64 num_panels(i64 outputs) { return ceil_div(outputs, PANEL_WIDTH); }

// Returns the multiply-adds of a matmul, as `parallel_for` wants them.
INLINE i64 linear_work(const LinearArgs *args) { return args->num_rows * args->weight.inputs * args->weight.outputs; }

// Returns the input that a stored column multiplies, or -1 for padding.
INLINE i64 input_of_column(const Weight *weight, i64 column) { return weight->order ? weight->order[column] : column; }

// Copies the activations of one row that some stored columns multiply. Padding multiplies zero.
INLINE void gather_columns(const Weight *weight, const float *row, i64 first_column, i64 count, float *out) {
  for (i64 i = 0; i < count; i++) {
    const i64 input = input_of_column(weight, first_column + i);
    out[i] = input < 0 ? 0 : row[input];
  }
}

// ---- The layout ----

// With integer activations a step has several inputs, and each output channel's codes for them are adjacent.
INLINE int inputs_per_step(int type) { return has_int16_activations(type) ? INTEGER_DOT_INPUTS : 1; }

INLINE int step_bytes(int type) { return PANEL_WIDTH / 8 * inputs_per_step(type) * WEIGHT_TRAITS[type].bits; }

INLINE int num_planes(int type) {
  if (is_grouped(type)) return 1;                         // cpu/weights.py arranges these types, in a single plane.
  if (WITH_AMX && has_int16_activations(type)) return 16;  // One AMX load reads a step from each of 16 planes.
  return NUM_PLANES;
}

INLINE int steps_per_turn(int type) {
  if (has_zero_points(type)) return 1;
  return ceil_div(CACHE_LINE, step_bytes(type));
}

// Returns the bytes that one panel takes in each plane.
INLINE i64 panel_bytes(int type, i64 num_steps) {
  if (is_in_k_blocks(type)) return k_block_panel_bytes(type, num_steps);
  const i64 turns_per_plane = ceil_div(num_steps, num_planes(type) * steps_per_turn(type));
  return turns_per_plane * steps_per_turn(type) * step_bytes(type);
}

// Returns the byte offset of a step from the start of its panel in the first plane.
INLINE i64 step_offset(int type, i64 plane_bytes, uint64_t step) {
  const uint64_t turn_steps = steps_per_turn(type);
  const uint64_t planes = num_planes(type);
  const uint64_t turn = step / turn_steps;
  const uint64_t step_in_plane = turn / planes * turn_steps + step % turn_steps;
  return turn % planes * plane_bytes + step_in_plane * step_bytes(type);
}

// Returns the place of an output channel within a step. bfloat16 keeps channels c and c + LANES in one 32-bit word, so
// that unpacking is a shift and a mask. With 4 lanes, the order of its channels is 0 4 1 5 2 6 3 7.
INLINE i64 place_in_step(int type, i64 channel) {
  if (type == TYPE_BFLOAT16) return channel % LANES * 2 + channel / LANES;
  return channel;
}

// ---- 16-bit integer activations ----

// Returns the scale that turns a row into 16-bit integers whose sums with 8-bit weights cannot overflow.
INLINE float int16_scale(const float *row, i64 inputs) {
  vec_f32 peaks = splat(1e-30f);
  for (i64 k = 0; k < inputs; k += LANES) {
    const vec_u32 bits = (vec_u32)load_partial(row + k, inputs - k, 0);
    const vec_f32 magnitudes = (vec_f32)(bits & 0x7fffffff);
    peaks = maximum(magnitudes, peaks);
  }
  const i64 largest_integer = min64(INT16_MAX, INT32_MAX / INT8_MAX / inputs);
  return reduce_max(peaks) / (float)largest_integer;
}

// Rounds x / scale to integers. Only the low 16 bits of each lane are meaningful.
INLINE vec_i32 round_to_int16(vec_f32 x, float scale) { return (vec_i32)(x / scale + ROUNDING_MAGIC); }
