// LoRA: computes out += x @ down @ up, with the factors of each row's adapter. See `LowRank` in low_rank.py.
//
// As in the matmul, each output is a single chain of fused multiply-adds in input order, whichever tile computes it.
#include "pool.h"
#include "weight_types.h"

#define MAX_TILE_ROWS 5  // A tile is some rows of one adapter, which share a read of its factors.

typedef struct {
  const char *down;  // [inputs, rank]
  const char *up;    // [rank, the part's outputs]
  i64 rank;          // Zero if the adapter leaves this part alone.
} Factors;

typedef struct {
  const Factors *factors;      // [adapters, num_parts]
  const i64 *part_starts;      // [num_parts + 1]. The first output of each part, and then the number of outputs.
  const float *x;              // [num_rows, inputs]
  const int32_t *adapter_ids;  // [num_rows]. Zero stands for no adapter.
  float *out;                  // [num_rows, outputs]
  i64 num_rows;
  i64 inputs;
  i64 outputs;
  i64 num_parts;
  i64 type;  // The type of the factors, which is one of the three floating-point types.
} LowRankArgs;

typedef struct {
  i64 num_rows;
  i64 rows[MAX_TILE_ROWS];
} Tile;

typedef struct {
  const LowRankArgs *args;
  Tile *tiles;
} TiledRows;

// One product of a tile: out[row] += x[row] @ matrix, for each of the tile's rows.
typedef struct {
  float *const *x;
  const char *matrix;  // [inputs, outputs]
  float *const *out;
  i64 inputs;
  i64 outputs;
} Product;

INLINE vec_f32 load_factor(const int type, const char *source) {
  if (type == TYPE_BFLOAT16) return load_bf16(source);
  if (type == TYPE_FLOAT16) return load_f16(source);
  return load(source);
}

// Computes a product, with `type` and `num_rows` as constants. The lanes beyond the matrix's last column read on into
// its next row, and are dropped.
INLINE void add_product_of_shape(const int type, const int num_rows, const Product product) {
  const i64 size = element_bytes(type);
  for (i64 column = 0; column < product.outputs; column += 2 * LANES) {
    vec_f32 sums[MAX_TILE_ROWS][2] = {0};
    const char *weights = product.matrix + column * size;

    NO_UNROLL for (i64 k = 0; k < product.inputs; k++) {
      const vec_f32 low = load_factor(type, weights);
      const vec_f32 high = load_factor(type, weights + LANES * size);
      __builtin_prefetch(weights + 512);
      UNROLL for (int row = 0; row < num_rows; row++) {
        sums[row][0] = fmadd(splat(product.x[row][k]), low, sums[row][0]);
        sums[row][1] = fmadd(splat(product.x[row][k]), high, sums[row][1]);
      }
      weights += product.outputs * size;
    }

    UNROLL for (int row = 0; row < num_rows; row++) {
      UNROLL for (int v = 0; v < 2; v++) {
        float *out = product.out[row] + column + v * LANES;
        const i64 remaining = product.outputs - column - v * LANES;
        store_partial(out, load_partial(out, remaining, 0) + sums[row][v], remaining);
      }
    }
  }
}

INLINE void add_product_of_type(const int type, i64 num_rows, const Product product) {
#define TILE_CASE(size)                                                                         \
  case size:                                                                                    \
    if (size <= MAX_TILE_ROWS) add_product_of_shape(type, min64(size, MAX_TILE_ROWS), product); \
    break;

  switch (num_rows) { FOR_EACH_TILE_SIZE(TILE_CASE) }
}

static void add_product(i64 type, i64 num_rows, const Product *product) {
  if (type == TYPE_BFLOAT16) add_product_of_type(TYPE_BFLOAT16, num_rows, *product);
  else if (type == TYPE_FLOAT16) add_product_of_type(TYPE_FLOAT16, num_rows, *product);
  else add_product_of_type(TYPE_FLOAT32, num_rows, *product);
}

// A work item is one tile and one part of the outputs.
static void add_to_part(const void *context, i64 item) {
  const TiledRows *tiled = context;
  const LowRankArgs *args = tiled->args;
  const Tile *tile = tiled->tiles + item / args->num_parts;
  const i64 part = item % args->num_parts;
  const i64 adapter_id = args->adapter_ids[tile->rows[0]];
  const Factors *factors = args->factors + adapter_id * args->num_parts + part;
  const i64 rank = factors->rank;
  if (rank == 0) return;

  const i64 buffer_bytes = MAX_TILE_ROWS * rank * sizeof(float);
  float *buffer = scratch(SCRATCH_ITEM, buffer_bytes);
  memset(buffer, 0, buffer_bytes);

  float *x[MAX_TILE_ROWS];
  float *shrunk[MAX_TILE_ROWS];
  float *out[MAX_TILE_ROWS];
  for (i64 i = 0; i < tile->num_rows; i++) {
    x[i] = (float *)args->x + tile->rows[i] * args->inputs;
    shrunk[i] = buffer + i * rank;
    out[i] = args->out + tile->rows[i] * args->outputs + args->part_starts[part];
  }

  const i64 part_outputs = args->part_starts[part + 1] - args->part_starts[part];
  const Product shrink = {.x = x, .matrix = factors->down, .out = shrunk, .inputs = args->inputs, .outputs = rank};
  const Product expand = {.x = shrunk, .matrix = factors->up, .out = out, .inputs = rank, .outputs = part_outputs};
  add_product(args->type, tile->num_rows, &shrink);
  add_product(args->type, tile->num_rows, &expand);
}

// Puts each row that has an adapter in a tile, and returns the number of tiles. An adapter's tiles are adjacent, so
// that its factors stay in the cache.
static i64 make_tiles(const LowRankArgs *args, Tile *tiles, char *is_in_tile) {
  memset(is_in_tile, 0, args->num_rows);
  i64 num_tiles = 0;

  for (i64 first_row = 0; first_row < args->num_rows; first_row++) {
    const int32_t adapter_id = args->adapter_ids[first_row];
    if (is_in_tile[first_row] || adapter_id == 0) continue;

    Tile *tile = NULL;
    for (i64 row = first_row; row < args->num_rows; row++) {
      if (args->adapter_ids[row] != adapter_id) continue;
      if (!tile || tile->num_rows == MAX_TILE_ROWS) {
        tile = &tiles[num_tiles];
        tile->num_rows = 0;
        num_tiles++;
      }
      tile->rows[tile->num_rows] = row;
      tile->num_rows++;
      is_in_tile[row] = 1;
    }
  }
  return num_tiles;
}

void add_low_rank(const LowRankArgs *args) {
  Tile *tiles = scratch(SCRATCH_KERNEL, args->num_rows * (sizeof(Tile) + 1));
  char *is_in_tile = (char *)(tiles + args->num_rows);
  const i64 num_tiles = make_tiles(args, tiles, is_in_tile);

  const TiledRows tiled = {.args = args, .tiles = tiles};
  const i64 work = num_tiles * MAX_TILE_ROWS * (args->inputs + args->outputs) * 2 * LANES;
  parallel_for(add_to_part, &tiled, num_tiles * args->num_parts, work);
}
EXPORT_KERNEL(add_low_rank, LowRankArgs);
