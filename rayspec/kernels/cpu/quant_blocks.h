// How a weight of a block type, such as Q4_K, is stored. kernels/block_matrix.py says what its numbers mean.
//
// A panel is a sequence of blocks. A block has its scales, and then each of its groups of 32 inputs:
//
//   block: scales | minimums or zero points | group 0 | group 1 | ...
//   group: group scales | group minimums | the codes of the first LANES channels | the codes of the other channels
//
// Every part but the codes has one number for each of the panel's channels. A type leaves out the parts that it lacks.
//
// A step is four neighbouring inputs. A vector of codes has one step, with one output channel in each 32-bit lane,
// which is what the instructions for dot products of bytes take. A group's eight steps are packed in `bits` vectors:
//
//   8 bits   Vector s is step s.
//   4 bits   Vector s has step s in its low nibbles, and step s + 4 in its high nibbles.
//   5 bits   A fifth vector has the top bit of step s as its bit s.
//   6 bits   Two more vectors have the top two bits of the first four steps, and of the last four.
//
// To "stage" a group is to unpack it into the L1 cache, in a form that is the same for every type. So a type needs
// only an unpacker, and all types share the kernels that multiply.
#pragma once
#include "panels.h"

#define GROUP_INPUTS 32
#define STEP_INPUTS 4
#define GROUP_STEPS (GROUP_INPUTS / STEP_INPUTS)
#define HALF_GROUP_STEPS (GROUP_STEPS / 2)

// A weight is (code - the type's zero code) * scale + offset. The last index of each field is the panel's vector.
typedef struct {
  vec_u8 codes[GROUP_STEPS][2];
  vec_f32 scales[2][2];  // Only a type with a scale for each half of a group has the second pair.
  vec_f32 offsets[2];    // Only a type with minimums or zero points has these.
} StagedGroup;

// A reader goes through a panel's groups in order.
typedef struct {
  const char *next;
  i64 groups_left;  // The current block has this many more groups.
  vec_f32 block_scales[2];
  vec_f32 block_offsets[2];
} BlockReader;

INLINE int zero_code(int type) { return WEIGHT_TRAITS[type].zero_code; }
INLINE int has_offsets(int type) { return WEIGHT_TRAITS[type].has_minimums || has_zero_points(type); }
INLINE int has_half_groups(int type) { return WEIGHT_TRAITS[type].scales_per_group == 2; }
INLINE i64 num_groups(const Weight *weight) { return weight->num_steps / GROUP_INPUTS; }

INLINE BlockReader block_reader_at(const Weight *weight, i64 panel) {
  return (BlockReader){.next = weight->panels + panel * quant_block_panel_bytes(weight), .groups_left = 0};
}

// Stages the reader's next `count` groups, and moves the reader on.
void stage_groups(const Weight *weight, BlockReader *reader, i64 count, StagedGroup *staged);

// Returns the weights that one vector of a staged group has for one of the group's inputs.
INLINE vec_f32 dequantise(int type, const StagedGroup *group, int input, int v) {
  const int step = input / STEP_INPUTS;
  const vec_u32 codes = (vec_u32)group->codes[step][v] >> (8 * (input % STEP_INPUTS)) & 0xff;
  const vec_f32 numbers = to_f32((vec_i32)codes - zero_code(type));

  const int half = has_half_groups(type) ? step / HALF_GROUP_STEPS : 0;
  if (has_offsets(type)) return fmadd(numbers, group->scales[half][v], group->offsets[v]);
  return numbers * group->scales[half][v];
}

// Adds the bias to one panel's sums for some rows, and writes them to the output. `sums` begins with the first row's.
INLINE void write_sums(const LinearArgs *args, i64 panel, i64 first_row, i64 num_rows, vec_f32 sums[][2]) {
  const Weight *weight = &args->weight;
  UNROLL for (int v = 0; v < 2; v++) {
    const i64 output = panel * PANEL_WIDTH + v * LANES;
    const i64 remaining = weight->outputs - output;
    vec_f32 bias = splat(0);
    if (weight->bias) bias = load_partial(weight->bias + output, remaining, 0);

    for (i64 row = 0; row < num_rows; row++) {
      store_partial(args->out + (first_row + row) * weight->outputs + output, sums[row][v] + bias, remaining);
    }
  }
}
