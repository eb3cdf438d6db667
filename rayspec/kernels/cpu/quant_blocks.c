// Stores a matrix of a block type, stages its groups, and reads its rows back out. quant_blocks.h explains the layout.
#include "quant_blocks.h"

// ---- Sizes, in bytes for each output channel ----

INLINE i64 block_scale_bytes(int type, const Weight *weight) {
  if (has_e8m0_scales(type)) return 1;
  return element_bytes(weight->scale_type);
}

INLINE i64 block_offset_bytes(int type) {
  if (WEIGHT_TRAITS[type].has_minimums) return sizeof(uint16_t);
  return has_zero_points(type);
}

INLINE i64 group_scale_bytes(int type) { return WEIGHT_TRAITS[type].scales_per_group; }
INLINE i64 group_minimum_bytes(int type) { return WEIGHT_TRAITS[type].has_minimums && group_scale_bytes(type); }
INLINE i64 group_code_bytes(int type) { return GROUP_INPUTS / 8 * WEIGHT_TRAITS[type].bits; }

i64 quant_block_panel_bytes(const Weight *weight) {
  const int type = weight->type;
  const i64 per_block = block_scale_bytes(type, weight) + block_offset_bytes(type);
  const i64 per_group = group_scale_bytes(type) + group_minimum_bytes(type) + group_code_bytes(type);
  const i64 num_blocks = weight->num_steps / weight->group_size;
  return PANEL_WIDTH * (num_blocks * per_block + num_groups(weight) * per_group);
}

// ---- Staging ----

// These shift each byte as part of a wider lane, so the caller must mask away the bits of the neighbouring bytes.
INLINE vec_u8 shift_left(vec_u8 x, int bits) { return (vec_u8)((vec_u16)x << bits); }
INLINE vec_u8 shift_right(vec_u8 x, int bits) { return (vec_u8)((vec_u16)x >> bits); }

// Moves the bit at place `from` of each byte to place `to`, with its neighbours.
INLINE vec_u8 move_bits(vec_u8 x, int from, int to) {
  if (from < to) return shift_left(x, to - from);
  return shift_right(x, from - to);
}

// Replaces each byte, which must be below 16, with that entry of a table.
INLINE vec_u8 look_up(const uint8_t table[16], vec_u8 indices) {
#if LANES == 16
  return (vec_u8)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
#elif LANES == 8
  const __m256i repeated_table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
  return (vec_u8)_mm256_shuffle_epi8(repeated_table, (__m256i)indices);
#else
  for (int i = 0; i < VECTOR_BYTES; i++) indices[i] = table[indices[i]];
  return indices;
#endif
}

// Returns one step's codes, from the `bits` vectors in which a group's steps are packed.
INLINE vec_u8 unpack_codes(const int type, const vec_u8 *packed, const int step) {
  const int bits = WEIGHT_TRAITS[type].bits;
  if (bits == 8) return packed[step];

  const int half = step / HALF_GROUP_STEPS;
  const int step_in_half = step % HALF_GROUP_STEPS;
  const vec_u8 nibbles = shift_right(packed[step_in_half], 4 * half) & 0x0f;
  if (bits == 5) return nibbles | (move_bits(packed[4], step, 4) & 0x10);
  if (bits == 6) return nibbles | (move_bits(packed[4 + half], 2 * step_in_half, 4) & 0x30);
  if (WEIGHT_TRAITS[type].has_levels) return look_up(WEIGHT_TRAITS[type].levels, nibbles);
  return nibbles;
}

INLINE vec_f32 load_block_scales(const int type, i64 scale_type, const char *source) {
  // The levels of MXFP4 are doubled, to make them integers. So its scales are halved.
  if (has_e8m0_scales(type)) return (vec_f32)((load_i8_as_i32(source) & 0xff) << 23) * 0.5f;
  if (scale_type == TYPE_FLOAT16) return load_f16(source);
  if (scale_type == TYPE_BFLOAT16) return load_bf16(source);
  return load(source);
}

INLINE void begin_block(const int type, const Weight *weight, BlockReader *reader) {
  UNROLL for (int v = 0; v < 2; v++) {
    reader->block_scales[v] = load_block_scales(type, weight->scale_type, reader->next);
    reader->next += LANES * block_scale_bytes(type, weight);
  }
  UNROLL for (int v = 0; v < 2; v++) {
    if (has_zero_points(type)) {
      reader->block_offsets[v] = -to_f32(load_i8_as_i32(reader->next)) * reader->block_scales[v];
    } else if (has_offsets(type)) {
      reader->block_offsets[v] = load_f16(reader->next);
    }
    reader->next += LANES * block_offset_bytes(type);
  }
  reader->groups_left = weight->group_size / GROUP_INPUTS;
}

// Returns a block's numbers, times the signed bytes that the reader is at, if the type has such bytes.
INLINE vec_f32 scale_for_group(vec_f32 of_block, const int has_bytes, BlockReader *reader) {
  if (!has_bytes) return of_block;
  const vec_f32 factors = to_f32(load_i8_as_i32(reader->next));
  reader->next += LANES;
  return of_block * factors;
}

INLINE void stage_group(const int type, BlockReader *reader, StagedGroup *staged) {
  UNROLL for (int half = 0; half < 1 + has_half_groups(type); half++) {
    UNROLL for (int v = 0; v < 2; v++) {
      staged->scales[half][v] = scale_for_group(reader->block_scales[v], group_scale_bytes(type), reader);
    }
  }
  if (has_offsets(type)) {
    UNROLL for (int v = 0; v < 2; v++) {
      staged->offsets[v] = scale_for_group(reader->block_offsets[v], group_minimum_bytes(type), reader);
    }
  }

  UNROLL for (int v = 0; v < 2; v++) {
    vec_u8 packed[GROUP_STEPS];
    UNROLL for (int i = 0; i < WEIGHT_TRAITS[type].bits; i++) {
      packed[i] = (vec_u8)load(reader->next);
      reader->next += VECTOR_BYTES;
    }
    UNROLL for (int step = 0; step < GROUP_STEPS; step++) staged->codes[step][v] = unpack_codes(type, packed, step);
  }
}

INLINE void stage_groups_of_type(const int type, const Weight *weight, BlockReader *reader, i64 count,
                                 StagedGroup *staged) {
  // Local copies can stay in registers.
  const Weight local_weight = *weight;
  BlockReader local_reader = *reader;
  for (i64 i = 0; i < count; i++) {
    if (local_reader.groups_left == 0) begin_block(type, &local_weight, &local_reader);
    stage_group(type, &local_reader, &staged[i]);
    local_reader.groups_left--;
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
