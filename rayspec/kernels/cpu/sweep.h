// A product with a weight that is stored in stretches, as the kernels that compute it see it.
//
// With float32 activations, each output is one chain of fused multiply-adds in input order, as in matmul.c.
//
// With bfloat16 activations, each stretch has two chains that start from zero, one for each half of its inputs. Their sum
// is added to the output, and subnormal numbers count as zero. AMX sums in this order and in no other. vdpbf16ps and
// fused multiply-adds can follow it, so all three give the same bits.
#pragma once
#include "stretches.h"

#define STRETCHES_AHEAD 4  // how far in front of their use weights are fetched from memory

// The most rows of a tile for vdpbf16ps. With more, storing its chains holds it up.
#define DOT_ROWS 4   // if the weights are staged
#define LONE_ROWS 8  // if it is the only tile, and unpacks them as it goes

// Every panel reads all the rows. So the inputs are gone through in sweeps, each of which fits in a cache.
typedef struct {
  Linear linear;
  i64 tiles, stretches, row_bytes;  // the last is of one row in one stretch
  char *x;                          // for each tile: [stretches, its rows, 16 pairs] for AMX, or else [words, its rows]
  i64 first, end;                   // the stretches of this sweep
} Sweep;

INLINE int uses_amx(const Weight *weight) { return WITH_AMX && weight->rounded; }

INLINE i64 tile_start(const Sweep *s, i64 tile) {
  const i64 rows = s->linear.rows;
  return uses_amx(&s->linear.weight) ? smaller(rows, tile * 2 * AMX_ROWS) : rows * tile / s->tiles;
}

// These add a panel's products over one sweep to the sums of all the rows.
void sweep_with_vectors(const Sweep *s, i64 panel, floats sums[][2]);
void sweep_with_amx(const Sweep *s, i64 panel, floats sums[][2]);

INLINE void prefetch_unit(const char *unit, int storage) {
  UNROLL for (int line = 0; line < 3 * VECTOR; line += LINE) __builtin_prefetch(unit + line, 0, 2);
  if (storage != PACKED) __builtin_prefetch(unit + 3 * VECTOR, 0, 2);
}

// Keeps memory busy at an even pace while staged weights are multiplied. Each tile fetches its part of the next ones.
typedef struct {
  const char *start;
  i64 plane_bytes, storage, tiles, credit;
  i64 unit, units, gap;  // after `units`, the next panel's begin `gap` bytes further on
} Prefetcher;

INLINE Prefetcher prefetcher_for(const Sweep *s, const Reader *reader, i64 staged) {
  const i64 length = s->end - s->first;
  return (Prefetcher){reader->next, reader->plane_bytes, reader->storage, s->tiles, 0, (staged + STRETCHES_AHEAD) * UNITS,
                      length * UNITS, (s->stretches - length) * share_bytes(reader->storage)};
}

// Notes that one tile has multiplied this many units.
INLINE void keep_pace(Prefetcher *f, int units) {
  for (f->credit += units; f->credit >= f->tiles; f->credit -= f->tiles, f->unit++)
    prefetch_unit(f->start + unit_offset(f->storage, f->plane_bytes, f->unit) + (f->unit >= f->units) * f->gap, f->storage);
}
