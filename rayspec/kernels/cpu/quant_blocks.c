// Stores a matrix of a block type, stages its groups, and reads its rows back out. quant_blocks.h explains the layout.
#include "block_reader.h"

i64 quant_block_panel_bytes(const Weight *weight) {
  const int type = weight->type;
  const i64 per_block = block_scale_bytes(type, weight) + block_offset_bytes(type);
  const i64 per_group = group_scale_bytes(type) + group_minimum_bytes(type) + group_code_bytes(type);
  const i64 num_blocks = weight->num_steps / weight->group_size;
  return PANEL_WIDTH * (num_blocks * per_block + num_groups(weight) * per_group);
}

// ---- Staging ----

INLINE void stage_groups_of_type(const int type, const Weight *weight, BlockReader *reader, i64 count,
                                 StagedGroup *staged) {
  // Local copies can stay in registers.
  const Weight local_weight = *weight;
  BlockReader local_reader = *reader;
  for (i64 i = 0; i < count; i++) {
    const char *packed = read_group(type, &local_weight, &local_reader, &staged[i]);
    UNROLL for (int v = 0; v < 2; v++) {
      vec_u8 codes[GROUP_STEPS];
      UNROLL for (int step = 0; step < GROUP_STEPS; step++) codes[step] = unpack_codes(type, packed, step, v);
      UNROLL for (int step = 0; step < GROUP_STEPS; step++) staged[i].codes[step][v] = codes[step];
    }
  }
  *reader = local_reader;
}

void stage_groups(const Weight *weight, BlockReader *reader, i64 count, StagedGroup *staged) {
#define STAGE_CASE(TYPE) \
  case TYPE:             \
    return stage_groups_of_type(TYPE, weight, reader, count, staged);

  switch (weight->type) { FOR_EACH_BLOCK_TYPE(STAGE_CASE) }
}

// ---- Storing ----

// The pointers after the weight are to the tensors of a `BlockMatrix`. Each has one row for each output channel.
typedef struct {
  Weight weight;  // Its panels start as zeros, and are written.
  const char *codes;
  const char *scales;
  const char *offsets;
  const char *group_scales;
  const char *group_minimums;
} StoreQuantBlocksArgs;

// Copies one element of `size` bytes from each of a panel's rows of a matrix, and returns the end of the copies.
INLINE char *store_column(const Weight *weight, i64 panel, const char *matrix, i64 num_columns, i64 column, i64 size,
                          char *destination) {
  if (size == 0) return destination;
  const i64 num_channels = min64(PANEL_WIDTH, weight->outputs - panel * PANEL_WIDTH);
  for (i64 channel = 0; channel < num_channels; channel++) {
    const char *source = matrix + ((panel * PANEL_WIDTH + channel) * num_columns + column) * size;
    for (i64 byte = 0; byte < size; byte++) destination[channel * size + byte] = source[byte];
  }
  return destination + PANEL_WIDTH * size;
}

// Packs a group's steps into `bits` vectors. `unpack_codes` is the inverse.
INLINE void pack_codes(int bits, const vec_u8 steps[GROUP_STEPS], vec_u8 packed[GROUP_STEPS]) {
  for (int i = 0; i < GROUP_STEPS; i++) packed[i] = (vec_u8){0};
  UNROLL for (int step = 0; step < GROUP_STEPS; step++) {
    const int half = step / HALF_GROUP_STEPS;
    const int step_in_half = step % HALF_GROUP_STEPS;
    if (bits == 8) packed[step] = steps[step];
    else packed[step_in_half] |= shift_left(steps[step] & 0x0f, 4 * half);

    if (bits == 5) packed[4] |= move_bits(steps[step] & 0x10, 4, step);
    if (bits == 6) packed[4 + half] |= move_bits(steps[step] & 0x30, 4, 2 * step_in_half);
  }
}

// Stores one group's codes for LANES output channels, and returns their end.
INLINE char *store_codes(const StoreQuantBlocksArgs *args, i64 first_output, i64 group, char *destination) {
  const Weight *weight = &args->weight;
  const i64 num_channels = min64(LANES, weight->outputs - first_output);
  _Alignas(CACHE_LINE) uint32_t steps[GROUP_STEPS][LANES] = {0};
  for (i64 channel = 0; channel < num_channels; channel++) {
    const char *source = args->codes + (first_output + channel) * weight->num_steps + group * GROUP_INPUTS;
    UNROLL for (int step = 0; step < GROUP_STEPS; step++) {
      memcpy(&steps[step][channel], source + step * STEP_INPUTS, STEP_INPUTS);
    }
  }

  const int bits = WEIGHT_TRAITS[weight->type].bits;
  vec_u8 packed[GROUP_STEPS];
  pack_codes(bits, (const vec_u8 *)steps, packed);
  for (int i = 0; i < bits; i++) store(destination + i * VECTOR_BYTES, (vec_f32)packed[i]);
  return destination + bits * VECTOR_BYTES;
}

static void store_panel(const void *context, i64 panel) {
  const StoreQuantBlocksArgs *args = context;
  const Weight *weight = &args->weight;
  const int type = weight->type;
  const i64 groups = num_groups(weight);
  const i64 groups_per_block = weight->group_size / GROUP_INPUTS;
  const i64 blocks = groups / groups_per_block;
  const i64 scales_per_group = WEIGHT_TRAITS[type].scales_per_group;
  char *next = (char *)block_reader_at(weight, panel).next;

  for (i64 group = 0; group < groups; group++) {
    if (group % groups_per_block == 0) {
      const i64 block = group / groups_per_block;
      next = store_column(weight, panel, args->scales, blocks, block, block_scale_bytes(type, weight), next);
      next = store_column(weight, panel, args->offsets, blocks, block, block_offset_bytes(type), next);
    }
    for (i64 column = group * scales_per_group; column < (group + 1) * scales_per_group; column++) {
      next = store_column(weight, panel, args->group_scales, groups * scales_per_group, column, 1, next);
    }
    next = store_column(weight, panel, args->group_minimums, groups, group, group_minimum_bytes(type), next);
    for (int v = 0; v < 2; v++) next = store_codes(args, panel * PANEL_WIDTH + v * LANES, group, next);
  }
}

void store_quant_blocks(const StoreQuantBlocksArgs *args) {
  const Weight *weight = &args->weight;
  parallel_for(store_panel, args, num_panels(weight->outputs), weight->outputs * weight->num_steps);
}
EXPORT_KERNEL(store_quant_blocks, StoreQuantBlocksArgs);

// ---- Reading ----

// Writes one output channel's weights to `out` [inputs].
void read_quant_block_row(const Weight *weight, i64 output, float *out) {
  const i64 channel = output % PANEL_WIDTH;
  BlockReader reader = block_reader_at(weight, output / PANEL_WIDTH);
  StagedGroup group;

  for (i64 column = 0; column < weight->num_steps; column++) {
    if (column % GROUP_INPUTS == 0) stage_groups(weight, &reader, 1, &group);
    const i64 input = input_of_column(weight, column);
    if (input < 0) continue;
    out[input] = dequantise(weight->type, &group, column % GROUP_INPUTS, channel / LANES)[channel % LANES];
  }
}
