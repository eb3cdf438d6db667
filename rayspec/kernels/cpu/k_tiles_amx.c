// Multiplies k-blocks by bfloat16 activations, with AMX.
#include "k_tiles.h"

#if WITH_AMX
#define STAGED_K_BLOCKS 8  // These stay in the L1 cache while the tiles' activations stream past them.
#define STAGING_COST 2     // Staging a k-block takes about as long as multiplying it by this many tiles.

// Registers 0 to 3 hold the sums, registers 4 and 5 the activations, and registers 6 and 7 the weights.
INLINE void multiply_k_block(i64 num_rows, const uint16_t *staged, const char *x) {
  amx_load(6, staged, 2 * VECTOR_BYTES);
  amx_stream_load(4, x, VECTOR_BYTES);
  amx_dot_bf16(0, 4, 6);
  amx_load(7, staged + 2 * LANES, 2 * VECTOR_BYTES);
  amx_dot_bf16(1, 4, 7);
  if (num_rows > AMX_ROWS) {
    amx_stream_load(5, x + AMX_ROWS * VECTOR_BYTES, VECTOR_BYTES);
    amx_dot_bf16(2, 5, 6);
    amx_dot_bf16(3, 5, 7);
  }
}

// A lone tile's sums stay in their registers. Staging runs one k-block ahead of the products, in a ring of four buffers.
INLINE void multiply_lone_tile(const KTileMatmul *matmul, KBlockReader *reader, uint16_t staged[][K_BLOCK_WEIGHTS],
                               vec_f32 sums[][2]) {
  const i64 num_rows = matmul->args.num_rows;
  Prefetcher prefetcher = make_prefetcher(matmul, reader, 0);

  amx_load_sums(num_rows, sums);
  for (i64 next = matmul->first_k_block; next <= matmul->end_k_block; next++) {
    if (next < matmul->end_k_block) {
      advance_prefetcher(&prefetcher, UNITS_PER_K_BLOCK);
      stage_k_block(reader, staged[next & 3]);
    }
    if (next > matmul->first_k_block) {
      const i64 k_block = next - 1;
      multiply_k_block(num_rows, staged[k_block & 3], tile_activations(matmul, 0, num_rows, k_block, VECTOR_BYTES));
    }
  }
  amx_store_sums(num_rows, sums);
}

// Several tiles take turns at each batch of staged k-blocks.
INLINE void multiply_several_tiles(const KTileMatmul *matmul, KBlockReader *reader, uint16_t staged[][K_BLOCK_WEIGHTS],
                                   vec_f32 sums[][2]) {
  Prefetcher prefetcher = make_prefetcher(matmul, reader, STAGED_K_BLOCKS);
  prefetcher.credit_per_unit += STAGING_COST;

  for (i64 first = matmul->first_k_block; first < matmul->end_k_block; first += STAGED_K_BLOCKS) {
    const i64 num_staged = min64(STAGED_K_BLOCKS, matmul->end_k_block - first);
    for (i64 i = 0; i < num_staged; i++) {
      advance_prefetcher(&prefetcher, STAGING_COST * UNITS_PER_K_BLOCK);
      stage_k_block(reader, staged[i]);
    }

    i64 first_row = 0;
    for (i64 tile = 0; tile < matmul->num_tiles; tile++) {
      const i64 num_rows = tile_first_row(matmul, tile + 1) - first_row;
      const char *x = tile_activations(matmul, first_row, num_rows, first, VECTOR_BYTES);
      amx_load_sums(num_rows, sums + first_row);
      for (i64 i = 0; i < num_staged; i++) {
        advance_prefetcher(&prefetcher, UNITS_PER_K_BLOCK);
        multiply_k_block(num_rows, staged[i], x + i * num_rows * VECTOR_BYTES);
      }
      amx_store_sums(num_rows, sums + first_row);
      first_row += num_rows;
    }
  }
}

void multiply_k_tile_with_amx(const KTileMatmul *matmul, i64 panel, vec_f32 sums[][2]) {
  _Alignas(CACHE_LINE) uint16_t staged[STAGED_K_BLOCKS][K_BLOCK_WEIGHTS];
  KBlockReader reader = reader_at(&matmul->args.weight, panel, matmul->first_k_block);
  amx_configure();
  if (matmul->num_tiles == 1) multiply_lone_tile(matmul, &reader, staged, sums);
  else multiply_several_tiles(matmul, &reader, staged, sums);
}
#else
void multiply_k_tile_with_amx(const KTileMatmul *matmul, i64 panel, vec_f32 sums[][2]) { __builtin_trap(); }
#endif
