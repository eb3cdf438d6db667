// How a weight is stored.
//
// A panel holds PANEL output columns, input index outermost. Its cache lines are dealt in turn to PLANES planes, each
// of which goes on with the next panel. So a thread reads several sequential streams at once, which the hardware
// prefetches faster than one.
#pragma once

#include "pool.h"

#define PANEL (2 * LANES)
#define PLANES 4
#define LINE 64

#define TILE_ROWS (LANES == 16 ? 12 : 6)  // two accumulators a row must stay in registers

typedef struct {
  uint32_t first_exception, window;  // the window's first exponent, in a bfloat16's bits
} Header;

typedef struct {
  uint32_t place, bits;  // the place is among the panel's staged weights; UINT32_MAX ends the panel's list
} Exception;

typedef struct {
  const char *panels;
  const float *scales, *bias;  // [outputs] or null; scales by group are like the offsets, and for FP4 are bytes
  const float *offsets;        // [panels, groups, PANEL]: an INT4 weight is value * scale + offset, exactly
  const int32_t *order;        // the input of each stored column, -1 for padding; or null
  const Header *headers;       // [panels], for PACKED
  const Exception *exceptions;
  i64 storage, outputs, inputs, width, group_size, plane_bytes;
  i64 rounded;  // it multiplies bfloat16 activations
} Weight;

typedef struct {
  Weight weight;
  const float *x;  // [rows, inputs]
  float *out;      // [rows, outputs]
  i64 rows;
} Linear;

INLINE int in_stretches(const Weight *weight) { return weight->storage >= UNPACKED; }
INLINE int is_grouped(int storage) { return storage >= INT4 && storage <= FP8; }
void linear_in_sweeps(const Linear *a);
void int8_linear_with_amx(const Linear *a);
void read_stretches(const Weight *weight, i64 row, float *out);
i64 stretch_panel_bytes(int storage, i64 inputs);

// The scale that turns a row into 16-bit integers whose sums with INT8 weights cannot overflow.
INLINE float integer_scale(const float *row, i64 inputs) {
  floats peaks = splat(1e-30f);
  for (i64 k = 0; k < inputs; k += LANES)
    peaks = maximum((floats)((words)load_some(row + k, inputs - k, 0) & 0x7fffffff), peaks);
  return lane_maximum(peaks) / (float)smaller(INT16_MAX, INT32_MAX / INT8_MAX / inputs);
}

// The low 16 bits of each lane are the integer.
INLINE ints to_integers(floats x, float scale) { return (ints)(x / scale + 0x1.8p23f); }

// Planes start at different places in a page, or their streams would compete for the same cache sets.
INLINE i64 padded_plane(i64 bytes) { return divide_up(bytes, 4096) * 4096 + 17 * LINE; }

// bf16 keeps columns c and c + LANES in one 32-bit word, so that widening is a shift and a mask.
INLINE i64 place_in_step(int storage, i64 column) {
  return storage == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

// A step is one input of a panel, or INT8_GROUP of them; a weight is `width` steps wide. native.py packs the
// grouped kinds.
// AMX reads a step of INT8 from each of 16 planes at once.
INLINE int step_bytes(int storage) {
  return storage == INT4 || storage == FP4 ? LANES : is_grouped(storage) ? PANEL : PANEL * element_size(storage);
}
INLINE int planes_of(int storage) { return is_grouped(storage) ? 1 : WITH_AMX && storage == INT8 ? 16 : PLANES; }
INLINE int steps_a_turn(int storage) { return storage == INT4 ? 1 : divide_up(LINE, step_bytes(storage)); }

// The bytes that one panel takes in each plane.
INLINE i64 panel_bytes(int storage, i64 inputs) {
  if (storage >= UNPACKED) return stretch_panel_bytes(storage, inputs);
  return divide_up(inputs, planes_of(storage) * steps_a_turn(storage)) * steps_a_turn(storage) * step_bytes(storage);
}

// The byte offset of a step from the start of its panel.
INLINE i64 step_offset(int storage, i64 plane_bytes, uint64_t input) {
  const uint64_t steps = steps_a_turn(storage), turn = input / steps, planes = planes_of(storage);
  return turn % planes * plane_bytes + (turn / planes * steps + input % steps) * step_bytes(storage);
}

// The FP4 numbers whose codes are each lane's lowest four bits.
INLINE floats from_fp4(ints codes) {
  static const float numbers[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
#if LANES == 16
  return _mm512_permutexvar_ps((__m512i)codes, load(numbers));
#elif LANES == 8
  return (floats)((words)_mm256_permutevar8x32_ps(load(numbers), (__m256i)codes) | (words)codes >> 3 << 31);
#else
  return (floats){numbers[codes[0] & 15], numbers[codes[1] & 15], numbers[codes[2] & 15], numbers[codes[3] & 15]};
#endif
}

// Loads one step of a panel as two vectors of floats. For INT8, each SIMD lane holds two 16-bit integers instead.
INLINE void widen(int storage, const char *from, floats *low, floats *high) {
  if (storage == BFLOAT16) {
    words pairs = (words)load(from);
#if LANES == 8
    // A full tile has no register left for the mask, and a sum that is spilled instead costs a quarter of the speed.
    static const words mask = {~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu};
    __asm__("vpand %2, %1, %0" : "=x"(*high) : "x"(pairs), "m"(mask));
#else
    *high = (floats)(pairs & 0xffff0000);
#endif
    *low = (floats)(pairs << 16);
  } else if (storage == FLOAT16) {
    *low = load_halves(from), *high = load_halves(from + 2 * LANES);
  } else if (storage == INT8) {
    *low = (floats)load_byte_pairs(from), *high = (floats)load_byte_pairs(from + 2 * LANES);
  } else if (storage == INT4) {
    ints pairs = load_bytes(from);
    *low = to_floats(pairs & 15), *high = to_floats(pairs >> 4 & 15);
  } else if (storage == FP4) {
    ints pairs = load_bytes(from);
    *low = from_fp4(pairs), *high = from_fp4(pairs >> 4);
  } else if (storage == GROUPED_INT8) {
    *low = to_floats(load_bytes(from)), *high = to_floats(load_bytes(from + LANES));
  } else if (storage == FP8) {  // with its bits moved to a float16's places, it is 2^-8 times itself
    const shorts halves = load_byte_pairs(from) << 7 & (int16_t)0xbf80;
    *low = load_halves(&halves), *high = load_halves((const char *)&halves + 2 * LANES);
  } else {
    *low = load(from), *high = load(from + 4 * LANES);
  }
}
