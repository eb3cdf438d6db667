// How a bfloat16 weight is stored if it is packed in 12 bits, or if it multiplies bfloat16 activations.
//
// A panel is a sequence of k-blocks. A k-block holds K_BLOCK inputs of the panel's PANEL_WIDTH output channels, which
// makes 32 vectors of bfloat16 numbers. Four vectors are a unit, and a k-block's eight units are dealt out to the
// planes:
//
//   plane 0: k-block 0 unit 0, k-block 0 unit 4, k-block 1 unit 0, ...
//   plane 1: k-block 0 unit 1, k-block 0 unit 5, k-block 1 unit 1, ...
//
// To "stage" a k-block is to copy its 32 vectors, unpacked and in order, to a buffer in the L1 cache.
//
// Packing uses the fact that nearly all of a panel's exponents lie in a window of 16 neighbouring values. Once the
// window's lowest exponent is subtracted, such a weight has four zero bits. With a window that starts at 112:
//
//   0.0390625      0 01111010 0100000     sign, exponent 122, mantissa
//   less 112       0 00001010 0100000
//                    ^^^^ the spare bits
//
// Three weights then have room for the 12 bits of a fourth, so a packed unit takes three vectors. The weights outside
// the window are the outliers. They are listed apart with all of their bits, so packing loses nothing.
#pragma once
#include "amx.h"
#include "panels.h"

#define K_BLOCK 32
#define K_BLOCK_WEIGHTS (K_BLOCK * PANEL_WIDTH)
#define UNITS_PER_K_BLOCK 8
#define UNIT_VECTORS 4
#define PACKED_UNIT_VECTORS 3
#define K_BLOCK_VECTORS (UNITS_PER_K_BLOCK * UNIT_VECTORS)

#define OWN_BITS 0x87ff  // The sign, the exponent within the window, and the mantissa.
#define SPARE_BITS 0x7800

// bfloat16 activations are multiplied by AMX, or else by the instruction vdpbf16ps, or else by fused multiply-adds.
#if LANES == 16 && defined(__AVX512BF16__) && !WITH_AMX
#define WITH_DPBF16 1
#else
#define WITH_DPBF16 0
#endif

// With narrower vectors, or on older cores, unpacking takes so long that a pass of five rows is slower for it.
#if LANES == 16 && defined(__AVX512BF16__)
#define PACKS_BY_DEFAULT 1
#else
#define PACKS_BY_DEFAULT 0
#endif

INLINE int is_packed(int type) { return WEIGHT_TRAITS[type].bits == 12; }

// ---- The layout ----

INLINE i64 num_k_blocks(i64 inputs) { return ceil_div(inputs, K_BLOCK); }
INLINE i64 unit_bytes(int packed) { return (packed ? PACKED_UNIT_VECTORS : UNIT_VECTORS) * VECTOR_BYTES; }

// Returns the bytes that one k-block takes in each plane.
INLINE i64 k_block_bytes(int packed) { return UNITS_PER_K_BLOCK / NUM_PLANES * unit_bytes(packed); }

// Returns the byte offset of a unit from the start of a k-block in the first plane. `unit` may run on into later ones.
INLINE i64 unit_offset(int packed, i64 plane_bytes, uint64_t unit) {
  return unit % NUM_PLANES * plane_bytes + unit / NUM_PLANES * unit_bytes(packed);
}

// AMX and vdpbf16ps multiply two inputs in each 32-bit lane. For them, weights and activations are stored in pairs.
INLINE int is_in_pairs(int bf16_activations) { return bf16_activations && (WITH_AMX || WITH_DPBF16); }

// Returns an input's place among a k-block's 16 pairs. The places make both instructions sum in the order of k_tiles.h.
//
// AMX sums the pairs' first halves in one chain, and their second halves in another: its pairs are (0 16) (1 17) ...
// vdpbf16ps adds both halves to one chain, the second half first: its pairs are (1 0) (3 2) ...
INLINE int place_in_pairs(int input) {
  if (WITH_AMX) return input % 16 * 2 + input / 16;
  return input ^ 1;
}

// Returns the index of a weight in a staged k-block.
INLINE int place_in_k_block(int bf16_activations, int input, int channel) {
  if (!is_in_pairs(bf16_activations)) return input * PANEL_WIDTH + place_in_step(TYPE_BFLOAT16, channel);

  const int pair = place_in_pairs(input) / 2;
  const int half = place_in_pairs(input) % 2;
  return pair * 2 * PANEL_WIDTH + 2 * channel + half;
}

// ---- Reading ----

// A reader goes through a panel's k-blocks in order.
typedef struct {
  const char *next_k_block;  // Its start in the first plane.
  const Outlier *next_outlier;
  i64 plane_bytes;
  i64 packed;
  uint32_t next_index;  // The index of the next k-block's first weight, counted as in `Outlier`.
  uint16_t window;
} KBlockReader;

INLINE KBlockReader reader_at(const Weight *weight, i64 panel, i64 k_block) {
  const int packed = is_packed(weight->type);
  const i64 k_blocks_before = panel * num_k_blocks(weight->inputs) + k_block;
  KBlockReader reader = {
      .next_k_block = weight->panels + k_blocks_before * k_block_bytes(packed),
      .plane_bytes = weight->plane_bytes,
      .packed = packed,
      .next_index = k_block * K_BLOCK_WEIGHTS,
  };
  if (packed) {
    reader.window = weight->headers[panel].window;
    reader.next_outlier = weight->outliers + weight->headers[panel].first_outlier;
    while (reader.next_outlier->index < reader.next_index) reader.next_outlier++;
  }
  return reader;
}

INLINE void advance_reader(KBlockReader *reader, int packed) {
  reader->next_k_block += k_block_bytes(packed);
  reader->next_index += K_BLOCK_WEIGHTS;
}

// Takes the bits that are set in `mask` from `first`, and the other bits from `second`.
INLINE vec_u16 blend_bits(uint16_t mask, vec_u16 first, vec_u16 second) {
#if LANES == 16
  return (vec_u16)_mm512_ternarylogic_epi32((__m512i)first, (__m512i)second, _mm512_set1_epi16(mask), 0xe4);
#else
  return (first & mask) | (second & (uint16_t)~mask);
#endif
}

// Returns one of a packed unit's four vectors. The lanes of outliers are wrong, and the caller must replace them.
//
// The spare bits of the three stored vectors hold the fourth vector: its bits 0 to 3, its bits 4 to 7, and its bits 8
// to 10 with its sign.
INLINE vec_u16 unpack_vector(const vec_u16 *unit, int vector, vec_u16 window) {
  if (vector < PACKED_UNIT_VECTORS) return (unit[vector] & OWN_BITS) + window;

  const vec_u16 low_byte = blend_bits(0xf, unit[0] >> 11, unit[1] >> 7);
  const vec_u16 high_byte = (vec_u16)((vec_i16)(unit[2] + unit[2]) >> 4);  // The signed shift leaves the sign on top.
  return (blend_bits(0xff, low_byte, high_byte) & OWN_BITS) + window;
}

// Stages the reader's next k-block in `staged`, and moves the reader on.
INLINE void stage_k_block(KBlockReader *reader, uint16_t *staged) {
  vec_u16 *vectors = (vec_u16 *)staged;
  if (reader->packed) {
    const vec_u16 window = (vec_u16){0} + reader->window;
    UNROLL for (int unit = 0; unit < UNITS_PER_K_BLOCK; unit++) {
      const vec_u16 *stored = (const vec_u16 *)(reader->next_k_block + unit_offset(1, reader->plane_bytes, unit));
      const vec_u16 loaded[PACKED_UNIT_VECTORS] = {stored[0], stored[1], stored[2]};
      UNROLL for (int v = 0; v < UNIT_VECTORS; v++) vectors[UNIT_VECTORS * unit + v] = unpack_vector(loaded, v, window);
    }
    while (reader->next_outlier->index < reader->next_index + K_BLOCK_WEIGHTS) {
      staged[reader->next_outlier->index - reader->next_index] = reader->next_outlier->bits;
      reader->next_outlier++;
    }
  } else {
    UNROLL for (int unit = 0; unit < UNITS_PER_K_BLOCK; unit++) {
      const vec_u16 *stored = (const vec_u16 *)(reader->next_k_block + unit_offset(0, reader->plane_bytes, unit));
      UNROLL for (int v = 0; v < UNIT_VECTORS; v++) vectors[UNIT_VECTORS * unit + v] = stored[v];
    }
  }
  advance_reader(reader, reader->packed);
}
