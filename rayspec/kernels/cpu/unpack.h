// The unpackers. Each type that is stored in panels has one, named `unpack_<the type's name>`.
//
// An unpacker loads one step of a panel. It gives the numbers that the codes stand for, before any scale or offset.
// `low` gets the panel's first LANES output channels, and `high` gets the other channels.
#pragma once
#include "panels.h"

INLINE void unpack_float32(const char *step, vec_f32 *low, vec_f32 *high) {
  *low = load(step);
  *high = load(step + 4 * LANES);
}

// Each 32-bit word holds a low channel in its lower half, and a high channel in its upper half.
INLINE void unpack_bfloat16(const char *step, vec_f32 *low, vec_f32 *high) {
  const vec_u32 pairs = (vec_u32)load(step);
#if LANES == 8
  // Read the mask from memory. A full tile has no register left for the mask, and spilling a sum in its place costs a
  // quarter of the speed.
  static const vec_u32 mask = {~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu};
  __asm__("vpand %2, %1, %0" : "=x"(*high) : "x"(pairs), "m"(mask));
#else
  *high = (vec_f32)(pairs & 0xffff0000);
#endif
  *low = (vec_f32)(pairs << 16);
}

INLINE void unpack_float16(const char *step, vec_f32 *low, vec_f32 *high) {
  *low = load_f16(step);
  *high = load_f16(step + 2 * LANES);
}

// This type multiplies integer activations. So each lane gets two inputs' weights, as 16-bit integers, and no float.
INLINE void unpack_channel_int8(const char *step, vec_f32 *low, vec_f32 *high) {
  *low = (vec_f32)load_i8_as_i16(step);
  *high = (vec_f32)load_i8_as_i16(step + 2 * LANES);
}

// Each byte holds a low channel in its lower four bits, and a high channel in its upper four bits.
INLINE void unpack_int4(const char *step, vec_f32 *low, vec_f32 *high) {
  const vec_i32 pairs = load_i8_as_i32(step);
  *low = to_f32(pairs & 15);
  *high = to_f32(pairs >> 4 & 15);
}

// Returns the E2M1 numbers whose codes are the lowest four bits of each lane.
INLINE vec_f32 look_up_fp4(vec_i32 codes) {
  static const float numbers[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
#if LANES == 16
  return _mm512_permutexvar_ps((__m512i)codes, load(numbers));
#elif LANES == 8
  const vec_u32 magnitudes = (vec_u32)_mm256_permutevar8x32_ps(load(numbers), (__m256i)codes);
  const vec_u32 signs = (vec_u32)codes >> 3 << 31;
  return (vec_f32)(magnitudes | signs);
#else
  return (vec_f32){numbers[codes[0] & 15], numbers[codes[1] & 15], numbers[codes[2] & 15], numbers[codes[3] & 15]};
#endif
}

// The bytes are laid out as for int4.
INLINE void unpack_fp4(const char *step, vec_f32 *low, vec_f32 *high) {
  const vec_i32 pairs = load_i8_as_i32(step);
  *low = look_up_fp4(pairs);
  *high = look_up_fp4(pairs >> 4);
}

INLINE void unpack_int8(const char *step, vec_f32 *low, vec_f32 *high) {
  *low = to_f32(load_i8_as_i32(step));
  *high = to_f32(load_i8_as_i32(step + LANES));
}

// An E4M3 number whose fields are moved to a float16's places is 2^-8 times itself. `scale_correction` makes up for it.
INLINE void unpack_fp8(const char *step, vec_f32 *low, vec_f32 *high) {
  const vec_i16 as_f16 = load_i8_as_i16(step) << 7 & (int16_t)0xbf80;
  *low = load_f16(&as_f16);
  *high = load_f16((const char *)&as_f16 + 2 * LANES);
}

// Returns the factor by which a type's unpacker is too small. Multiplying a group's scales by it costs less than
// multiplying every weight.
INLINE int scale_correction(int type) { return type == TYPE_FP8 ? 256 : 1; }

// Calls a type's unpacker.
INLINE void unpack_step(int type, const char *step, vec_f32 *low, vec_f32 *high) {
#define UNPACK_CASE(TYPE, name) \
  case TYPE:                    \
    return unpack_##name(step, low, high);

  switch (type) {
    FOR_EACH_PANEL_TYPE(UNPACK_CASE)
    default:
      __builtin_unreachable();
  }
#undef UNPACK_CASE
}

// Returns the PANEL_WIDTH scales that multiply the unpacker's results in one group, or null for a type without groups.
// `group` counts the groups of the earlier panels too. Scales that need converting are put in `buffer`.
INLINE const float *unpack_group_scales(const int type, const Weight *weight, i64 group, float *buffer) {
  if (!is_grouped(type)) return NULL;

  const float *floats = weight->scales;
  const char *exponents = weight->scales;
  if (!has_e8m0_scales(type) && scale_correction(type) == 1) return floats + group * PANEL_WIDTH;

  for (i64 channel = 0; channel < PANEL_WIDTH; channel += LANES) {
    const i64 index = group * PANEL_WIDTH + channel;
    vec_f32 scales;
    if (has_e8m0_scales(type)) scales = (vec_f32)((load_i8_as_i32(exponents + index) & 255) << 23);
    else scales = load(floats + index);
    if (scale_correction(type) != 1) scales *= (float)scale_correction(type);
    store(buffer + channel, scales);
  }
  return buffer;
}
