// out = x @ weight^T for INT8 weights, with AMX's byte dot products.
//
// Rows are rounded to 16-bit integers as in matmul.c, and their high and low bytes are multiplied apart. The sums are
// exact, so the bits are those of every other instruction set.
#include "amx.h"
#include "panels.h"

#if WITH_AMX
#define CHUNK 64  // inputs in a tile
#define STEP (2 * LINE)  // the bytes of a chunk in each plane
#define CHUNKS_AHEAD 4

typedef struct {
  Linear linear;
  i64 chunks, tiles;
  char *digits;  // for each tile and chunk: [high and low, its rows, CHUNK]
  float *scales;
} Product;

INLINE i64 rows_of(const Product *p, i64 tile) { return smaller(AMX_ROWS, p->linear.rows - tile * AMX_ROWS); }
INLINE char *digits_of(const Product *p, i64 tile) { return p->digits + tile * AMX_ROWS * p->chunks * 2 * CHUNK; }

static void split_row(const void *context, i64 row) {
  const Product *p = context;
  const i64 inputs = p->linear.weight.inputs, rows = rows_of(p, row / AMX_ROWS);
  const float *from = p->linear.x + row * inputs, scale = p->scales[row] = integer_scale(from, inputs);
  char *start = digits_of(p, row / AMX_ROWS) + row % AMX_ROWS * CHUNK;
  for (i64 k = 0; k < p->chunks * CHUNK; k += LANES) {
    const ints whole = to_integers(load_some(from + k, inputs - k, 0), scale);
    char *to = start + k / CHUNK * 2 * rows * CHUNK + k % CHUNK;
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)(whole >> 8)));
    _mm_storeu_si128((void *)(to + rows * CHUNK), _mm512_cvtepi32_epi8((__m512i)whole));
  }
}

static void multiply_panel(const void *context, i64 panel) {
  const Product *p = context;
  const Weight *weight = &p->linear.weight;
  const char *start = weight->panels + panel * p->chunks * STEP;
  const i64 plane = weight->plane_bytes, ahead = (CHUNKS_AHEAD + (p->tiles > 1) * p->chunks) * STEP;
  configure_tiles();
  for (i64 tile = 0; tile < p->tiles; tile++) {
    const i64 rows = rows_of(p, tile);
    const char *w = start, *x = digits_of(p, tile);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (i64 chunk = 0; chunk < p->chunks; chunk++, w += STEP, x += 2 * rows * CHUNK) {
      for (i64 i = tile; i < AMX_ROWS; i += p->tiles)  // each tile fetches its part of the planes
        __builtin_prefetch(w + i * plane + ahead, 0, 2), __builtin_prefetch(w + i * plane + ahead + LINE, 0, 2);
      load_tile(6, w, plane), load_tile(4, x, CHUNK), dot_signed(0, 4, 6);
      load_tile(7, w + LINE, plane), dot_signed(1, 4, 7);
      load_tile(5, x + rows * CHUNK, CHUNK), dot_unsigned(2, 5, 6), dot_unsigned(3, 5, 7);
    }
    floats sums[2 * AMX_ROWS][2];
    store_sums(2 * AMX_ROWS, sums);
    for (int v = 0; v < 2; v++) {
      const i64 column = panel * PANEL + v * LANES, left = weight->outputs - column;
      const floats scales = load_some(weight->scales + column, left, 1);
      const floats bias = weight->bias ? load_some(weight->bias + column, left, 0) : splat(0);
      for (i64 i = 0, row = tile * AMX_ROWS; i < rows; i++, row++) {
        const floats sum = to_floats((ints)(((words)sums[i][v] << 8) + (words)sums[AMX_ROWS + i][v]));
        store_some(p->linear.out + row * weight->outputs + column, sum * scales * p->scales[row] + bias, left);
      }
    }
  }
}

void int8_linear_with_amx(const Linear *a) {
  Product p = {*a, divide_up(a->weight.inputs, CHUNK), divide_up(a->rows, AMX_ROWS)};
  const i64 bytes = (2 * a->rows * p.chunks + AMX_ROWS) * CHUNK;  // AMX reads whole tiles
  p.digits = scratch(FOR_OPERATION, bytes + a->rows * sizeof(float));
  p.scales = (float *)(p.digits + bytes);
  parallel(split_row, &p, a->rows, a->rows * a->weight.inputs * 4);
  parallel(multiply_panel, &p, divide_up(a->weight.outputs, PANEL), a->rows * a->weight.inputs * a->weight.outputs);
}
#endif
