// What the kernels share that multiply a weight which is stored in k-blocks.
//
// Every panel reads all the activations, and a long prompt's activations do not fit in a cache. So the inputs are cut
// into k-tiles. A k-tile is a range of k-blocks whose activations do fit. All the panels are multiplied over one k-tile
// before the next k-tile begins, and the sums wait in the output meanwhile. A "tile", without the k, is a set of rows.
//
// With float32 activations, each output is one chain of fused multiply-adds in input order, as in matmul.c.
//
// With bfloat16 activations, each k-block has two chains that start from zero, and subnormal numbers count as zero:
//
//   output += (x0 w0 + x1 w1 + ... + x15 w15) + (x16 w16 + x17 w17 + ... + x31 w31)
//
// AMX sums in this order and in no other. vdpbf16ps and fused multiply-adds can follow the same order, so all three
// give the same bits.
#pragma once
#include "k_blocks.h"

#define PREFETCH_K_BLOCKS 4  // Weights are fetched from memory this far ahead of their use.

// These are the most rows in a tile for vdpbf16ps. With more rows, storing the chains holds the instruction up. The
// first limit is for staged weights. The second is for a lone tile, which unpacks the weights as it goes.
#define DPBF16_STAGED_ROWS 4
#define DPBF16_LONE_ROWS 8

typedef struct {
  LinearArgs args;
  i64 num_tiles;
  i64 num_k_blocks;
  i64 row_bytes;  // The bytes of one row's activations in one k-block.
  // These are the arranged activations. For AMX, each tile is [num_k_blocks, the tile's rows, 16 pairs]. Otherwise
  // each tile is [words, the tile's rows], where a 32-bit word is one float32 or a pair of bfloat16 numbers.
  char *x;
  i64 first_k_block;  // This field and the next give the current k-tile.
  i64 end_k_block;
} KTileMatmul;

INLINE int uses_amx(const Weight *weight) { return WITH_AMX && has_bf16_activations(weight->type); }

// AMX takes full tiles first. The vector kernels share the rows out evenly.
INLINE i64 tile_first_row(const KTileMatmul *matmul, i64 tile) {
  const i64 num_rows = matmul->args.num_rows;
  if (uses_amx(&matmul->args.weight)) return min64(num_rows, tile * 2 * AMX_ROWS);
  return num_rows * tile / matmul->num_tiles;
}

// Returns the arranged activations of the tile that starts at `first_row`, from one k-block on.
INLINE char *tile_activations(const KTileMatmul *matmul, i64 first_row, i64 num_rows, i64 k_block, i64 row_bytes) {
  return matmul->x + (first_row * matmul->num_k_blocks + k_block * num_rows) * row_bytes;
}

// These functions add one panel's products over the current k-tile to `sums` [num_rows, 2].
void multiply_k_tile_with_vectors(const KTileMatmul *matmul, i64 panel, vec_f32 sums[][2]);
void multiply_k_tile_with_amx(const KTileMatmul *matmul, i64 panel, vec_f32 sums[][2]);

// ---- Prefetching ----

INLINE void prefetch_unit(const char *unit, int packed) {
  UNROLL for (int offset = 0; offset < PACKED_UNIT_VECTORS * VECTOR_BYTES; offset += CACHE_LINE) {
    prefetch_l2(unit + offset);
  }
  if (!packed) prefetch_l2(unit + PACKED_UNIT_VECTORS * VECTOR_BYTES);
}

// A prefetcher keeps memory busy at an even pace while staged weights are multiplied. With three tiles, for example,
// each unit is multiplied three times, so one unit is prefetched for every three units that are multiplied.
typedef struct {
  const char *start;  // The panel's first k-block in this k-tile.
  i64 plane_bytes;
  i64 packed;
  i64 credit_per_unit;  // One unit is prefetched for this much credit.
  i64 credit;
  i64 next_unit;
  i64 num_units;  // The units of one panel in this k-tile.
  i64 gap_bytes;  // The next panel's units for this k-tile begin this far beyond the end of this panel's units.
} Prefetcher;

// Makes a prefetcher for a kernel that stages `num_staged` k-blocks at a time.
INLINE Prefetcher make_prefetcher(const KTileMatmul *matmul, const KBlockReader *reader, i64 num_staged) {
  const i64 k_tile_length = matmul->end_k_block - matmul->first_k_block;
  return (Prefetcher){
      .start = reader->next_k_block,
      .plane_bytes = reader->plane_bytes,
      .packed = reader->packed,
      .credit_per_unit = matmul->num_tiles,
      .credit = 0,
      .next_unit = (num_staged + PREFETCH_K_BLOCKS) * UNITS_PER_K_BLOCK,
      .num_units = k_tile_length * UNITS_PER_K_BLOCK,
      .gap_bytes = (matmul->num_k_blocks - k_tile_length) * k_block_bytes(reader->packed),
  };
}

// Notes that one tile has multiplied `num_units` units, and prefetches as many units as have become due.
INLINE void advance_prefetcher(Prefetcher *prefetcher, int num_units) {
  prefetcher->credit += num_units;
  while (prefetcher->credit >= prefetcher->credit_per_unit) {
    const i64 offset = unit_offset(prefetcher->packed, prefetcher->plane_bytes, prefetcher->next_unit);
    const int is_in_next_panel = prefetcher->next_unit >= prefetcher->num_units;
    const i64 gap = is_in_next_panel ? prefetcher->gap_bytes : 0;
    prefetch_unit(prefetcher->start + offset + gap, prefetcher->packed);
    prefetcher->credit -= prefetcher->credit_per_unit;
    prefetcher->next_unit++;
  }
}
