// out = x @ weight^T, on a weight that is stored in stretches.
#include "sweep.h"

// Half of the L2 cache. But the L3 cache of a Zen keeps up with its vectors, and each further sweep rereads the outputs.
#define SWEEP_BYTES (WITH_AMX ? 1 << 20 : WITH_DOT ? 1 << 22 : 1 << 19)

// Rounds to the nearest bfloat16, ties to even.
INLINE floats rounded(floats x) {
  return choose(x == x, (floats)(((words)x + 0x7fff + ((words)x >> 16 & 1)) & 0xffff0000), splat(NAN));
}

// Copies a tile's rows to `x`, in the type and the order in which they are multiplied.
static void arrange_tile(const void *context, i64 tile) {
  const Sweep *s = context;
  const Weight *weight = &s->linear.weight;
  const i64 inputs = weight->inputs, first = tile_start(s, tile), rows = tile_start(s, tile + 1) - first;
  uint16_t upper_halves[STRETCH];
  for (int k = 0; k < STRETCH; k++) upper_halves[place_in_pairs(k)] = 2 * k + 1;
  for (i64 row = 0; row < rows; row++) {
    const float *from = s->linear.x + (first + row) * inputs;
    char *to = s->x + first * s->stretches * s->row_bytes;
    for (i64 k = 0; k < inputs; k += STRETCH, to += rows * s->row_bytes) {
      floats x[STRETCH / LANES];
      UNROLL for (int v = 0; v < STRETCH / LANES; v++) {
        x[v] = load_some(from + k + v * LANES, inputs - k - v * LANES, 0);
        if (weight->rounded) x[v] = rounded(x[v]);
      }
#if WITH_AMX || WITH_DOT
      if (weight->rounded)
        x[0] = (floats)_mm512_permutex2var_epi16((__m512i)x[0], (__m512i)load(upper_halves), (__m512i)x[1]);
#endif
      if (uses_amx(weight)) store(to + row * VECTOR, x[0]);
      else for (i64 word = 0; word < s->row_bytes / 4; word++) memcpy(to + 4 * (word * rows + row), (char *)x + 4 * word, 4);
    }
  }
}

static void multiply_panel(const void *context, i64 panel) {
  const Sweep *s = context;
  const Weight *weight = &s->linear.weight;
  const i64 rows = s->linear.rows, left = weight->outputs - panel * PANEL;
  floats(*sums)[2] = scratch(FOR_ITEM, (rows + AMX_ROWS) * sizeof *sums), bias[2] = {0};
  float *out = s->linear.out + panel * PANEL;
  for (i64 row = 0; row < rows; row++)
    UNROLL for (int v = 0; v < 2; v++)
      sums[row][v] = s->first ? load_some(out + row * weight->outputs + v * LANES, left - v * LANES, 0) : splat(0);
  (uses_amx(weight) ? sweep_with_amx : sweep_with_vectors)(s, panel, sums);
  for (int v = 0; v < 2 && weight->bias && s->end == s->stretches; v++)
    bias[v] = load_some(weight->bias + panel * PANEL + v * LANES, left - v * LANES, 0);
  for (i64 row = 0; row < rows; row++)
    UNROLL for (int v = 0; v < 2; v++)
      store_some(out + row * weight->outputs + v * LANES, sums[row][v] + bias[v], left - v * LANES);
}

static i64 tile_rows(const Weight *weight, i64 rows) {
  if (uses_amx(weight)) return 2 * AMX_ROWS;
  if (WITH_DOT && weight->rounded) return rows <= LONE_ROWS && weight->storage == USUAL_STORAGE ? LONE_ROWS : DOT_ROWS;
  return TILE_ROWS;
}

void linear_in_sweeps(const Linear *a) {
  const Weight *weight = &a->weight;
  const i64 tiles = divide_up(a->rows, tile_rows(weight, a->rows));
  Sweep s = {*a, tiles, stretches_of(weight->inputs), STRETCH * (in_pairs(weight->rounded) ? 2 : 4)};
  s.x = scratch(FOR_OPERATION, (a->rows * s.stretches + AMX_ROWS) * s.row_bytes);  // AMX reads whole tiles
  parallel(arrange_tile, &s, tiles, a->rows * weight->inputs * 4);
  const i64 length = divide_up(s.stretches, divide_up(larger(1, a->rows * s.stretches * s.row_bytes), SWEEP_BYTES));
  for (; s.first < s.stretches; s.first = s.end) {
    s.end = smaller(s.first + length, s.stretches);
    parallel(multiply_panel, &s, divide_up(weight->outputs, PANEL), a->rows * weight->inputs * weight->outputs);
  }
}
