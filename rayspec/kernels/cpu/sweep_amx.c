// Multiplies stretches by bfloat16 activations with AMX.
#include "sweep.h"

#if WITH_AMX
#define STAGED 8        // stretches, which stay in the L1 cache while the rows stream past them
#define STAGING_PACE 2  // staging takes about as long as this many tiles

// Tiles 4 and 5 hold the rows, and 6 and 7 the weights.
INLINE void multiply_stretch(i64 rows, const uint16_t *weights, const char *x) {
  load_tile(6, weights, 2 * VECTOR), stream_tile(4, x, VECTOR), dot_bfloat16(0, 4, 6);
  load_tile(7, weights + 2 * LANES, 2 * VECTOR), dot_bfloat16(1, 4, 7);
  if (rows > AMX_ROWS) stream_tile(5, x + AMX_ROWS * VECTOR, VECTOR), dot_bfloat16(2, 5, 6), dot_bfloat16(3, 5, 7);
}

void sweep_with_amx(const Sweep *s, i64 panel, floats sums[][2]) {
  _Alignas(LINE) uint16_t staged[STAGED][STRETCH_WEIGHTS];
  Reader reader = reader_at(&s->linear.weight, panel, s->first);
  Prefetcher ahead = prefetcher_for(s, &reader, s->tiles == 1 ? 0 : STAGED);
  configure_tiles();
  if (s->tiles == 1) {  // the sums stay in their tiles, and staging runs one stretch ahead of them
    const i64 rows = s->linear.rows;
    load_sums(rows, sums);
    for (i64 next = s->first; next <= s->end; next++) {
      if (next < s->end) keep_pace(&ahead, UNITS), stage(&reader, staged[next & 3]);
      if (next > s->first) multiply_stretch(rows, staged[(next - 1) & 3], s->x + (next - 1) * rows * VECTOR);
    }
    store_sums(rows, sums);
    return;
  }
  ahead.tiles += STAGING_PACE;
  for (i64 first = s->first; first < s->end; first += STAGED) {
    const i64 count = smaller(STAGED, s->end - first);
    for (i64 i = 0; i < count; i++) keep_pace(&ahead, STAGING_PACE * UNITS), stage(&reader, staged[i]);
    for (i64 tile = 0, row = 0, rows; tile < s->tiles; tile++, row += rows) {
      rows = tile_start(s, tile + 1) - row;
      const char *x = s->x + (row * s->stretches + first * rows) * VECTOR;
      load_sums(rows, sums + row);
      for (i64 i = 0; i < count; i++) keep_pace(&ahead, UNITS), multiply_stretch(rows, staged[i], x + i * rows * VECTOR);
      store_sums(rows, sums + row);
    }
  }
}
#else
void sweep_with_amx(const Sweep *s, i64 panel, floats sums[][2]) { __builtin_trap(); }
#endif
