// LoRA: out += x @ down @ up, with the factors of each row's adapter.
//
// As in the matmul, each output is a single chain of fused multiply-adds in input order, whatever tile computes it.
#include "pool.h"

#define TILE 5  // rows of one adapter that share a read of its factors

typedef struct {
  const char *down, *up;  // [inputs, rank] and [rank, the part's outputs]
  i64 rank;
} Factors;

typedef struct {
  const Factors *table;     // [adapters, parts]
  const i64 *edges;         // [parts + 1], among the outputs
  const float *x;           // [rows, inputs]
  const int32_t *adapters;  // [rows]
  float *out;               // [rows, outputs]
  i64 rows, inputs, outputs, parts, storage;
} LowRank;

typedef struct {
  i64 count, rows[TILE];
} Tile;

typedef struct {
  const LowRank *terms;
  Tile *tiles;
} Tiled;

INLINE floats load_stored(const int storage, const char *from) {
  if (storage != BFLOAT16) return storage == FLOAT16 ? load_halves(from) : load(from);
#if LANES == 16
  return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#elif LANES == 8
  return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
#else
  words bits;
  for (int i = 0; i < LANES; i++) bits[i] = ((const uint16_t *)from)[i];
  return (floats)(bits << 16);
#endif
}

// Adds x @ matrix to each row of `out`. The lanes beyond the last column read on into the next input, and are dropped.
INLINE void add_product(const int storage, const int rows, float *const *x, const char *matrix, i64 inputs, i64 width,
                        float *const *out) {
  const i64 size = element_size(storage);
  for (i64 column = 0; column < width; column += 2 * LANES) {
    floats sums[TILE][2] = {0};
    const char *from = matrix + column * size;
    ROLL for (i64 k = 0; k < inputs; k++, from += width * size) {
      const floats low = load_stored(storage, from), high = load_stored(storage, from + LANES * size);
      __builtin_prefetch(from + 512);
      UNROLL for (int row = 0; row < rows; row++) {
        sums[row][0] = fused(splat(x[row][k]), low, sums[row][0]);
        sums[row][1] = fused(splat(x[row][k]), high, sums[row][1]);
      }
    }
    UNROLL for (int row = 0; row < rows; row++)
      UNROLL for (int half = 0; half < 2; half++) {
        float *to = out[row] + column + half * LANES;
        const i64 left = width - column - half * LANES;
        store_some(to, load_some(to, left, 0) + sums[row][half], left);
      }
  }
}

#define ROWS(storage, rows) \
  case storage * TILE + rows: \
    return add_product(storage, rows, x, matrix, inputs, width, out);
#define TILES(storage) ROWS(storage, 1) ROWS(storage, 2) ROWS(storage, 3) ROWS(storage, 4) ROWS(storage, 5)

static void multiply(i64 storage, i64 rows, float *const *x, const char *matrix, i64 inputs, i64 width, float *const *out) {
  switch (storage * TILE + rows) { TILES(FLOAT32) TILES(BFLOAT16) TILES(FLOAT16) }
}

static void add_to_part(const void *context, i64 item) {
  const Tiled *tiled = context;
  const LowRank *a = tiled->terms;
  const Tile *tile = tiled->tiles + item / a->parts;
  const i64 part = item % a->parts;
  const Factors *factors = a->table + a->adapters[tile->rows[0]] * a->parts + part;
  if (!factors->rank) return;
  const i64 bytes = TILE * factors->rank * sizeof(float);
  float *room = memset(scratch(FOR_ITEM, bytes), 0, bytes), *x[TILE], *narrow[TILE], *out[TILE];
  for (i64 i = 0; i < tile->count; i++) {
    x[i] = (float *)a->x + tile->rows[i] * a->inputs, narrow[i] = room + i * factors->rank;
    out[i] = a->out + tile->rows[i] * a->outputs + a->edges[part];
  }
  multiply(a->storage, tile->count, x, factors->down, a->inputs, factors->rank, narrow);
  multiply(a->storage, tile->count, narrow, factors->up, factors->rank, a->edges[part + 1] - a->edges[part], out);
}

void add_low_rank(const LowRank *a) {
  Tiled tiled = {a, scratch(FOR_OPERATION, a->rows * (sizeof(Tile) + 1))};
  char *taken = memset(tiled.tiles + a->rows, 0, a->rows);
  i64 count = 0;
  for (i64 first = 0; first < a->rows; first++) {  // an adapter's tiles are adjacent, so its factors stay in the cache
    if (taken[first] || !a->adapters[first]) continue;
    for (i64 row = first; row < a->rows; row++) {
      if (a->adapters[row] != a->adapters[first]) continue;
      if (row == first || tiled.tiles[count - 1].count == TILE) tiled.tiles[count++].count = 0;
      Tile *tile = tiled.tiles + count - 1;
      tile->rows[tile->count++] = row, taken[row] = 1;
    }
  }
  parallel(add_to_part, &tiled, count * a->parts, count * TILE * (a->inputs + a->outputs) * 2 * LANES);
}
EXPORT_KERNEL(add_low_rank, LowRank);
