// Computes out = x @ weight^T + bias, for a weight that is stored in k-blocks. k_tiles.h explains the method.
#include "k_tiles.h"

// These are the most bytes of activations in one k-tile, which is usually half of the L2 cache. A Zen with vdpbf16ps
// takes more, since its L3 cache keeps up with its vectors, and each further k-tile rereads the outputs.
#if WITH_AMX
#define K_TILE_BYTES (1 << 20)
#elif WITH_DPBF16
#define K_TILE_BYTES (1 << 22)
#else
#define K_TILE_BYTES (1 << 19)
#endif

// Rounds to the nearest bfloat16, with ties to even. The result is still a float32, whose lower half is zero.
INLINE vec_f32 round_to_bf16(vec_f32 x) {
  const vec_u32 bits = (vec_u32)x;
  const vec_u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  const vec_i32 is_number = x == x;
  return where(is_number, (vec_f32)rounded, splat(NAN));
}

// Copies a tile's rows to `matmul->x`, in the type and the order in which they are multiplied.
static void arrange_tile(const void *context, i64 tile) {
  const KTileMatmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  const int bf16_activations = has_bf16_activations(weight->type);
  const i64 inputs = weight->inputs;
  const i64 first_row = tile_first_row(matmul, tile);
  const i64 num_rows = tile_first_row(matmul, tile + 1) - first_row;

  // This permutation picks the upper halves of 32 float32 numbers, and puts them in pairs.
  uint16_t pair_order[K_BLOCK];
  for (int k = 0; k < K_BLOCK; k++) pair_order[place_in_pairs(k)] = 2 * k + 1;

  for (i64 row = 0; row < num_rows; row++) {
    const float *source = matmul->args.x + (first_row + row) * inputs;
    char *destination = tile_activations(matmul, first_row, num_rows, 0, matmul->row_bytes);

    for (i64 k = 0; k < inputs; k += K_BLOCK) {
      vec_f32 x[K_BLOCK / LANES];
      UNROLL for (int v = 0; v < K_BLOCK / LANES; v++) {
        x[v] = load_partial(source + k + v * LANES, inputs - k - v * LANES, 0);
        if (bf16_activations) x[v] = round_to_bf16(x[v]);
      }
#if WITH_AMX || WITH_DPBF16
      if (bf16_activations) {
        x[0] = (vec_f32)_mm512_permutex2var_epi16((__m512i)x[0], (__m512i)load(pair_order), (__m512i)x[1]);
      }
#endif

      if (WITH_AMX && bf16_activations) {
        store(destination + row * VECTOR_BYTES, x[0]);
      } else {
        for (i64 word = 0; word < matmul->row_bytes / 4; word++) {
          memcpy(destination + 4 * (word * num_rows + row), (char *)x + 4 * word, 4);
        }
      }
      destination += num_rows * matmul->row_bytes;
    }
  }
}

// Adds one panel's products over the current k-tile to the output.
static void multiply_panel(const void *context, i64 panel) {
  const KTileMatmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  const i64 num_rows = matmul->args.num_rows;
  const i64 remaining = weight->outputs - panel * PANEL_WIDTH;
  float *out = matmul->args.out + panel * PANEL_WIDTH;

  // A later k-tile goes on from the sums that the k-tile before it left in the output. AMX reads whole registers, so
  // the buffer has AMX_ROWS spare rows.
  vec_f32(*sums)[2] = scratch(SCRATCH_ITEM, (num_rows + AMX_ROWS) * sizeof *sums);
  for (i64 row = 0; row < num_rows; row++) {
    UNROLL for (int v = 0; v < 2; v++) {
      if (matmul->first_k_block == 0) sums[row][v] = splat(0);
      else sums[row][v] = load_partial(out + row * weight->outputs + v * LANES, remaining - v * LANES, 0);
    }
  }

  if (uses_amx(weight)) multiply_k_tile_with_amx(matmul, panel, sums);
  else multiply_k_tile_with_vectors(matmul, panel, sums);

  vec_f32 bias[2] = {0};
  const int is_last_k_tile = matmul->end_k_block == matmul->num_k_blocks;
  if (weight->bias && is_last_k_tile) {
    for (int v = 0; v < 2; v++) {
      bias[v] = load_partial(weight->bias + panel * PANEL_WIDTH + v * LANES, remaining - v * LANES, 0);
    }
  }
  for (i64 row = 0; row < num_rows; row++) {
    UNROLL for (int v = 0; v < 2; v++) {
      store_partial(out + row * weight->outputs + v * LANES, sums[row][v] + bias[v], remaining - v * LANES);
    }
  }
}

static i64 max_tile_rows(const Weight *weight, i64 num_rows) {
  if (uses_amx(weight)) return 2 * AMX_ROWS;
  if (WITH_DPBF16 && has_bf16_activations(weight->type)) {
    const int fits_lone_tile = num_rows <= DPBF16_LONE_ROWS && is_packed(weight->type) == PACKS_BY_DEFAULT;
    return fits_lone_tile ? DPBF16_LONE_ROWS : DPBF16_STAGED_ROWS;
  }
  return MAX_TILE_ROWS;
}

void linear_in_k_tiles(const LinearArgs *args) {
  const Weight *weight = &args->weight;
  const i64 num_rows = args->num_rows;
  const i64 activation_bytes = is_in_pairs(has_bf16_activations(weight->type)) ? 2 : 4;
  KTileMatmul matmul = {
      .args = *args,
      .num_tiles = ceil_div(num_rows, max_tile_rows(weight, num_rows)),
      .num_k_blocks = num_k_blocks(weight->inputs),
      .row_bytes = K_BLOCK * activation_bytes,
  };

  // AMX always reads AMX_ROWS rows, so the buffer goes on beyond the last tile.
  const i64 x_bytes = num_rows * matmul.num_k_blocks * matmul.row_bytes;
  matmul.x = scratch(SCRATCH_KERNEL, x_bytes + AMX_ROWS * matmul.row_bytes);
  parallel_for(arrange_tile, &matmul, matmul.num_tiles, num_rows * weight->inputs * 4);

  const i64 num_k_tiles = ceil_div(max64(1, x_bytes), K_TILE_BYTES);
  const i64 k_tile_length = ceil_div(matmul.num_k_blocks, num_k_tiles);
  while (matmul.first_k_block < matmul.num_k_blocks) {
    matmul.end_k_block = min64(matmul.first_k_block + k_tile_length, matmul.num_k_blocks);
    parallel_for(multiply_panel, &matmul, num_panels(weight->outputs), linear_work(args));
    matmul.first_k_block = matmul.end_k_block;
  }
}
