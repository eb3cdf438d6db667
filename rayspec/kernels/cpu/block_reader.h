// Reads the groups of a weight of a block type. quant_blocks.h explains the layout. In every function here, the type
// must be a constant.
#pragma once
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

// ---- Codes ----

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

INLINE vec_u8 packed_vector(const char *packed, int index) { return (vec_u8)load(packed + index * VECTOR_BYTES); }

// Returns one step's codes for the panel's vector `v`, from a group's packed codes.
INLINE vec_u8 unpack_codes(const int type, const char *packed, const int step, const int v) {
  const int bits = WEIGHT_TRAITS[type].bits;
  packed += v * bits * VECTOR_BYTES;
  if (bits == 8) return packed_vector(packed, step);

  const int half = step / HALF_GROUP_STEPS;
  const int step_in_half = step % HALF_GROUP_STEPS;
  const vec_u8 nibbles = shift_right(packed_vector(packed, step_in_half), 4 * half) & 0x0f;
  if (bits == 5) return nibbles | (move_bits(packed_vector(packed, 4), step, 4) & 0x10);
  if (bits == 6) return nibbles | (move_bits(packed_vector(packed, 4 + half), 2 * step_in_half, 4) & 0x30);
  if (WEIGHT_TRAITS[type].has_levels) return look_up(WEIGHT_TRAITS[type].levels, nibbles);
  return nibbles;
}

// ---- Scales ----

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

// Moves the reader past its next group. Writes the group's scales and offsets, and returns its packed codes.
INLINE const char *read_group(const int type, const Weight *weight, BlockReader *reader, StagedGroup *group) {
  if (reader->groups_left == 0) begin_block(type, weight, reader);
  reader->groups_left--;

  UNROLL for (int half = 0; half < 1 + has_half_groups(type); half++) {
    UNROLL for (int v = 0; v < 2; v++) {
      group->scales[half][v] = scale_for_group(reader->block_scales[v], group_scale_bytes(type), reader);
    }
  }
  if (has_offsets(type)) {
    UNROLL for (int v = 0; v < 2; v++) {
      group->offsets[v] = scale_for_group(reader->block_offsets[v], group_minimum_bytes(type), reader);
    }
  }

  const char *packed = reader->next;
  reader->next += PANEL_WIDTH * group_code_bytes(type);
  return packed;
}
