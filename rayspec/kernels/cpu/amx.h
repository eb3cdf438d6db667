// Intel's matrix unit. It has eight tiles of AMX_ROWS rows, and a row is one vector.
#pragma once
#include "vector.h"

#define AMX_ROWS 16

#if WITH_AMX
// The compiler's own forms do not tell it that they read memory.
#define TILE_MEMORY(text, address, stride) ({ __asm__ volatile(text : : "r"(address), "r"((i64)(stride)) : "memory"); })
#define load_tile(tile, from, stride) TILE_MEMORY("tileloadd (%0,%1,1), %%tmm" #tile, from, stride)
#define stream_tile(tile, from, stride) TILE_MEMORY("tileloaddt1 (%0,%1,1), %%tmm" #tile, from, stride)
#define store_tile(tile, to, stride) TILE_MEMORY("tilestored %%tmm" #tile ", (%0,%1,1)", to, stride)
#define dot_bfloat16(sums, rows, weights) ({ _tile_dpbf16ps(sums, rows, weights); })
#define dot_signed(sums, rows, weights) ({ _tile_dpbssd(sums, rows, weights); })
#define dot_unsigned(sums, rows, weights) ({ _tile_dpbusd(sums, rows, weights); })  // only the rows are unsigned

// Other libraries on this thread may have left the tiles in other shapes.
INLINE void configure_tiles(void) {
  static const _Alignas(64) struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {[0 ... 7] = 64}, {[0 ... 7] = AMX_ROWS}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

// Tiles 0 and 1 hold the sums of a panel's first AMX_ROWS rows, and tiles 2 and 3 those of the next.
INLINE void load_sums(i64 rows, floats sums[][2]) {
  load_tile(0, &sums[0][0], sizeof *sums), load_tile(1, &sums[0][1], sizeof *sums);
  if (rows > AMX_ROWS) load_tile(2, &sums[AMX_ROWS][0], sizeof *sums), load_tile(3, &sums[AMX_ROWS][1], sizeof *sums);
}

INLINE void store_sums(i64 rows, floats sums[][2]) {
  store_tile(0, &sums[0][0], sizeof *sums), store_tile(1, &sums[0][1], sizeof *sums);
  if (rows > AMX_ROWS) store_tile(2, &sums[AMX_ROWS][0], sizeof *sums), store_tile(3, &sums[AMX_ROWS][1], sizeof *sums);
}
#endif
