// How a bfloat16 weight is stored if it is packed in 12 bits, or is to multiply bfloat16 activations.
//
// A panel is a row of stretches, each with STRETCH inputs of its PANEL columns. A stretch is cut into UNITS units of four
// vectors, which are dealt in turn to the planes. A kernel stages a few stretches in the L1 cache, and reads them there.
//
// Nearly all of a panel's exponents lie in one window of 16. With the window's start taken off, such a weight has four
// zero bits, so three vectors have room for a fourth. The other weights are listed apart, as exceptions. No bit is lost.
#pragma once
#include "amx.h"
#include "panels.h"

#define STRETCH 32
#define STRETCH_WEIGHTS (STRETCH * PANEL)
#define UNITS 8
#define VECTOR (4 * LANES)  // bytes

#define OWN_BITS 0x87ff    // the sign, the exponent within the window, and the mantissa
#define SPARE_BITS 0x7800

// bfloat16 activations are multiplied by AMX, or else by vdpbf16ps, or else by fused multiply-adds.
#if LANES == 16 && defined(__AVX512BF16__) && !WITH_AMX
#define WITH_DOT 1
#else
#define WITH_DOT 0
#endif

// With narrower vectors, or on older cores, unpacking takes so long that a pass of five rows is slower for it.
#if LANES == 16 && defined(__AVX512BF16__)
#define USUAL_STORAGE PACKED
#else
#define USUAL_STORAGE UNPACKED
#endif

typedef uint16_t halves __attribute__((vector_size(VECTOR)));

// The bits of `mask` from the first, and the others from the second.
INLINE halves blend(uint16_t mask, halves first, halves second) {
#if LANES == 16
  return (halves)_mm512_ternarylogic_epi32((__m512i)first, (__m512i)second, _mm512_set1_epi16(mask), 0xe4);
#else
  return (first & mask) | (second & (uint16_t)~mask);
#endif
}

INLINE int in_pairs(int rounded) { return rounded && (WITH_AMX || WITH_DOT); }
INLINE i64 stretches_of(i64 inputs) { return divide_up(inputs, STRETCH); }
INLINE i64 unit_bytes(int storage) { return (storage == PACKED ? 3 : 4) * VECTOR; }
INLINE i64 share_bytes(int storage) { return UNITS / PLANES * unit_bytes(storage); }  // of a stretch, in each plane

INLINE i64 unit_offset(int storage, i64 plane_bytes, uint64_t unit) {
  return unit % PLANES * plane_bytes + unit / PLANES * unit_bytes(storage);
}

// Where an input goes among a stretch's 16 pairs. AMX sums the pairs' first halves in one chain and their second halves
// in another. vdpbf16ps adds both to one chain, the second first.
INLINE int place_in_pairs(int input) { return WITH_AMX ? input % 16 * 2 + input / 16 : input ^ 1; }

INLINE int place_in_stretch(int rounded, int input, int column) {
  if (!in_pairs(rounded)) return input * PANEL + place_in_step(BFLOAT16, column);
  return place_in_pairs(input) / 2 * 2 * PANEL + 2 * column + place_in_pairs(input) % 2;
}

// Stages a panel's stretches in order.
typedef struct {
  const char *next;  // in the first plane
  const Exception *exception;
  i64 plane_bytes, storage;
  uint32_t place;  // of the next stretch's first weight
  uint16_t window;
} Reader;

INLINE Reader reader_at(const Weight *weight, i64 panel, i64 stretch) {
  Reader reader = {.plane_bytes = weight->plane_bytes, .storage = weight->storage, .place = stretch * STRETCH_WEIGHTS};
  reader.next = weight->panels + (panel * stretches_of(weight->inputs) + stretch) * share_bytes(weight->storage);
  if (weight->storage == PACKED) {
    reader.window = weight->headers[panel].window;
    reader.exception = weight->exceptions + weight->headers[panel].first_exception;
    while (reader.exception->place < reader.place) reader.exception++;
  }
  return reader;
}

// One of a packed unit's four vectors, but for its exceptions.
INLINE halves unpack(const halves *unit, int vector, halves window) {
  if (vector < 3) return (unit[vector] & OWN_BITS) + window;
  const halves low = blend(0xf, unit[0] >> 11, unit[1] >> 7), high = (halves)((shorts)(unit[2] + unit[2]) >> 4);
  return (blend(0xff, low, high) & OWN_BITS) + window;
}

INLINE void stage(Reader *reader, uint16_t *to) {
  if (reader->storage == PACKED) {
    const halves window = (halves){0} + reader->window;
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      const halves *from = (const halves *)(reader->next + unit_offset(PACKED, reader->plane_bytes, unit));
      const halves packed[3] = {from[0], from[1], from[2]};
      UNROLL for (int v = 0; v < 4; v++) ((halves *)to)[4 * unit + v] = unpack(packed, v, window);
    }
    for (; reader->exception->place < reader->place + STRETCH_WEIGHTS; reader->exception++)
      to[reader->exception->place - reader->place] = reader->exception->bits;
  } else {
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      const halves *from = (const halves *)(reader->next + unit_offset(UNPACKED, reader->plane_bytes, unit));
      UNROLL for (int v = 0; v < 4; v++) ((halves *)to)[4 * unit + v] = from[v];
    }
  }
  reader->next += share_bytes(reader->storage), reader->place += STRETCH_WEIGHTS;
}
