// Multiplies k-blocks with vector instructions: vdpbf16ps, or fused multiply-adds.
//
// A lone tile reads the weights straight into registers, if they are stored as this CPU stores them by default.
// Otherwise a few k-blocks are staged at a time, and the tiles take turns at them.
#include "k_tiles.h"
#include "unpack.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#define FLUSH_SUBNORMALS 0x8040  // These bits of MXCSR make subnormal inputs and results zero.
#endif

// This many k-blocks are staged at a time as float32, or twice as many as pairs of bfloat16 numbers.
#define STAGED_K_BLOCKS 4
#define HALF_K_BLOCK_UNITS (UNITS_PER_K_BLOCK / 2)

// Repeats a statement for each `row` of the tile, and for each of the row's two vectors `v`.
#define FOR_EACH_SUM UNROLL for (int row = 0; row < num_rows; row++) UNROLL for (int v = 0; v < 2; v++)

// This is where a tile gets its weights. A lone tile uses `reader`, and any other tile uses `staged`.
typedef struct {
  KBlockReader reader;
  Prefetcher prefetcher;
  const vec_f32 *staged;
} WeightSource;

// Returns one vector of a stored unit, unpacked and with its outliers, as bfloat16 numbers.
INLINE vec_f32 read_vector(KBlockReader *reader, const vec_u16 *stored, int unit, int vector) {
  if (!PACKS_BY_DEFAULT) return (vec_f32)stored[vector];

  vec_u16 weights = unpack_vector(stored, vector, (vec_u16){0} + reader->window);
  const uint32_t first_index = reader->next_index + (UNIT_VECTORS * unit + vector) * PANEL_WIDTH;
  while (__builtin_expect(reader->next_outlier->index < first_index + PANEL_WIDTH, 0)) {
    // The empty assembly statements pin the copy to memory. So only this rare path goes through memory.
    vec_u16 patched = weights;
    __asm__("" : "+m"(patched));
    ((uint16_t *)&patched)[reader->next_outlier->index - first_index] = reader->next_outlier->bits;
    __asm__("" : "+m"(patched));
    weights = patched;
    reader->next_outlier++;
  }
  return (vec_f32)weights;
}

// Multiplies one word of each row's activations by a panel's weights for that word, and adds to the row's chains.
INLINE void multiply_word(const int bf16_activations, const int num_rows, vec_f32 low, vec_f32 high, const float *x,
                          vec_f32 chains[][2]) {
  UNROLL for (int row = 0; row < num_rows; row++) {
#if WITH_DPBF16
    if (bf16_activations) {
      const __m512bh pair = (__m512bh)_mm512_set1_epi32(((const int32_t *)x)[row]);
      chains[row][0] = _mm512_dpbf16_ps(chains[row][0], pair, (__m512bh)low);
      chains[row][1] = _mm512_dpbf16_ps(chains[row][1], pair, (__m512bh)high);
      continue;
    }
#endif
    chains[row][0] = accumulate(chains[row][0], splat(x[row]), low);
    chains[row][1] = accumulate(chains[row][1], splat(x[row]), high);
  }
}

// Extends each row's chains through the units from `unit` up to `end_unit` of one k-block. Returns the activations
// that follow those units. The first three parameters are constants.
INLINE const float *multiply_units(const int bf16_activations, const int is_lone, const int num_rows, int unit,
                                   int end_unit, WeightSource *source, const float *x, vec_f32 chains[][2]) {
  KBlockReader *reader = &source->reader;
  const int vectors_per_word = is_in_pairs(bf16_activations) ? 2 : 1;

  NO_UNROLL for (; unit < end_unit; unit++) {
    const char *stored = reader->next_k_block + unit_offset(PACKS_BY_DEFAULT, reader->plane_bytes, unit);
    if (is_lone) prefetch_unit(stored + PREFETCH_K_BLOCKS * k_block_bytes(PACKS_BY_DEFAULT), PACKS_BY_DEFAULT);
    else advance_prefetcher(&source->prefetcher, 1);

    UNROLL for (int vector = 0; vector < UNIT_VECTORS; vector += vectors_per_word) {
      vec_f32 low, high;
      if (!is_lone) {
        low = source->staged[0];
        high = source->staged[1];
        source->staged += 2;
      } else if (is_in_pairs(bf16_activations)) {
        low = read_vector(reader, (const vec_u16 *)stored, unit, vector);
        high = read_vector(reader, (const vec_u16 *)stored, unit, vector + 1);
      } else {
        const vec_f32 step = read_vector(reader, (const vec_u16 *)stored, unit, vector);
        unpack_bfloat16((const char *)&step, &low, &high);
      }
      multiply_word(bf16_activations, num_rows, low, high, x, chains);
      x += num_rows;
    }
  }
  return x;
}

// Adds the products of `count` k-blocks with float32 activations to a tile's sums. Each sum is a single chain.
INLINE void multiply_f32_k_blocks(const int is_lone, const int num_rows, i64 count, WeightSource *source,
                                  const float *x, vec_f32 sums[][2]) {
  vec_f32 chains[MAX_TILE_ROWS][2];
  FOR_EACH_SUM chains[row][v] = sums[row][v];
  for (; count; count--) {
    x = multiply_units(0, is_lone, num_rows, 0, UNITS_PER_K_BLOCK, source, x, chains);
    if (is_lone) advance_reader(&source->reader, PACKS_BY_DEFAULT);
  }
  FOR_EACH_SUM sums[row][v] = chains[row][v];
}

// Adds the products of `count` k-blocks with bfloat16 activations to a tile's sums. Each half of a k-block is a chain.
INLINE void multiply_bf16_k_blocks(const int is_lone, const int num_rows, i64 count, WeightSource *source,
                                   const float *x, vec_f32 sums[][2]) {
  vec_f32 chains[MAX_TILE_ROWS][2];
  vec_f32 first_half[MAX_TILE_ROWS][2];
  for (; count; count--) {
    NO_UNROLL for (int unit = 0; unit < UNITS_PER_K_BLOCK; unit += HALF_K_BLOCK_UNITS) {
      FOR_EACH_SUM chains[row][v] = splat(0);
      x = multiply_units(1, is_lone, num_rows, unit, unit + HALF_K_BLOCK_UNITS, source, x, chains);
      if (unit) {
        FOR_EACH_SUM sums[row][v] += first_half[row][v] + chains[row][v];
      } else {
        FOR_EACH_SUM first_half[row][v] = chains[row][v];
      }
      // Pin `first_half` to memory, since the registers have room only for the chains.
      __asm__("" : : "r"(first_half) : "memory");
    }
    if (is_lone) advance_reader(&source->reader, PACKS_BY_DEFAULT);
  }
}

// ---- The tile kernels ----

// Each tile kernel adds the products of `count` k-blocks to one tile's sums.
typedef void (*TileKernel)(i64 num_rows, i64 count, WeightSource *source, const float *x, vec_f32 sums[][2]);

// Calls the copy of the loops that has this number of rows as a constant.
INLINE void multiply_tile(const int bf16_activations, const int is_lone, i64 num_rows, i64 count, WeightSource *source,
                          const float *x, vec_f32 sums[][2]) {
#define TILE_CASE(size)                                                                                        \
  case size:                                                                                                   \
    if (size > MAX_TILE_ROWS) break;                                                                           \
    if (bf16_activations) multiply_bf16_k_blocks(is_lone, min64(size, MAX_TILE_ROWS), count, &local, x, sums); \
    else multiply_f32_k_blocks(is_lone, min64(size, MAX_TILE_ROWS), count, &local, x, sums);                   \
    break;

  if (bf16_activations && WITH_AMX) return;  // k_tiles_amx.c multiplies these activations.

  WeightSource local = *source;  // A local copy can stay in registers.
  switch (num_rows) { FOR_EACH_TILE_SIZE(TILE_CASE) }
  source->prefetcher.next_unit = local.prefetcher.next_unit;
  source->prefetcher.credit = local.prefetcher.credit;
}

static void lone_f32_tile(i64 num_rows, i64 count, WeightSource *source, const float *x, vec_f32 sums[][2]) {
  multiply_tile(/* bf16_activations */ 0, /* is_lone */ 1, num_rows, count, source, x, sums);
}

static void lone_bf16_tile(i64 num_rows, i64 count, WeightSource *source, const float *x, vec_f32 sums[][2]) {
  multiply_tile(/* bf16_activations */ 1, /* is_lone */ 1, num_rows, count, source, x, sums);
}

static void staged_f32_tile(i64 num_rows, i64 count, WeightSource *source, const float *x, vec_f32 sums[][2]) {
  multiply_tile(/* bf16_activations */ 0, /* is_lone */ 0, num_rows, count, source, x, sums);
}

#if WITH_DPBF16
#define K_BLOCK_PAIRS (K_BLOCK / 2)

// Adds the products of `count` staged k-blocks to a tile's sums. The tile is so small that both chains and the sums all
// stay in registers.
INLINE void multiply_staged_pairs(const int num_rows, i64 count, WeightSource *source, const int32_t *x,
                                  vec_f32 sums[][2]) {
  vec_f32 totals[DPBF16_STAGED_ROWS][2];
  vec_f32 chains[2][DPBF16_STAGED_ROWS][2];
  FOR_EACH_SUM totals[row][v] = sums[row][v];

  const vec_f32 *staged = source->staged;
  for (; count; count--) {
    advance_prefetcher(&source->prefetcher, UNITS_PER_K_BLOCK);
    FOR_EACH_SUM {
      chains[0][row][v] = splat(0);
      chains[1][row][v] = splat(0);
    }

    // The two chains take turns, to hide the instruction's latency. So the pairs come in the order 0, 8, 1, 9, ...
    // The empty assembly statements keep the compiler to the order that is written here.
    UNROLL for (int step = 0; step < K_BLOCK_PAIRS; step++) {
      const int half = step % 2;
      const int word = half * (K_BLOCK_PAIRS / 2) + step / 2;
      vec_f32 low = staged[2 * word];
      vec_f32 high = staged[2 * word + 1];
      __asm__ volatile("" : "+v"(low), "+v"(high));
      UNROLL for (int row = 0; row < num_rows; row++) {
        const __m512bh pair = (__m512bh)_mm512_set1_epi32(x[word * num_rows + row]);
        chains[half][row][0] = _mm512_dpbf16_ps(chains[half][row][0], pair, (__m512bh)low);
        chains[half][row][1] = _mm512_dpbf16_ps(chains[half][row][1], pair, (__m512bh)high);
        __asm__ volatile("" : "+v"(chains[half][row][0]), "+v"(chains[half][row][1]));
      }
    }

    FOR_EACH_SUM totals[row][v] += chains[0][row][v] + chains[1][row][v];
    staged += K_BLOCK_VECTORS;
    x += K_BLOCK_PAIRS * num_rows;
  }
  FOR_EACH_SUM sums[row][v] = totals[row][v];
}

static void staged_bf16_tile(i64 num_rows, i64 count, WeightSource *source, const float *x, vec_f32 sums[][2]) {
  WeightSource local = *source;  // A local copy can stay in registers.
  const int32_t *pairs = (const int32_t *)x;
  if (num_rows == 1) multiply_staged_pairs(1, count, &local, pairs, sums);
  else if (num_rows == 2) multiply_staged_pairs(2, count, &local, pairs, sums);
  else if (num_rows == 3) multiply_staged_pairs(3, count, &local, pairs, sums);
  else multiply_staged_pairs(DPBF16_STAGED_ROWS, count, &local, pairs, sums);
  source->prefetcher = local.prefetcher;
}
#else
static void staged_bf16_tile(i64 num_rows, i64 count, WeightSource *source, const float *x, vec_f32 sums[][2]) {
  multiply_tile(/* bf16_activations */ 1, /* is_lone */ 0, num_rows, count, source, x, sums);
}
#endif

// ---- One panel over one k-tile ----

// Stages `count` k-blocks. Weights in pairs stay as bfloat16, and the other weights are widened to float32.
INLINE void stage_k_blocks(KBlockReader *reader, int in_pairs, i64 count, vec_f32 *staged) {
  for (i64 i = 0; i < count; i++) {
    vec_f32 narrow[K_BLOCK_VECTORS];
    stage_k_block(reader, (uint16_t *)(in_pairs ? staged : narrow));
    if (in_pairs) {
      staged += K_BLOCK_VECTORS;
      continue;
    }
    UNROLL for (int v = 0; v < K_BLOCK_VECTORS; v++) {
      unpack_bfloat16((const char *)&narrow[v], &staged[0], &staged[1]);
      staged += 2;
    }
  }
}

// This function is not inlined, so that the compiler cannot move its arithmetic across the changes to MXCSR.
static __attribute__((noinline)) void multiply_k_tile(const KTileMatmul *matmul, i64 panel, vec_f32 sums[][2]) {
  const Weight *weight = &matmul->args.weight;
  const int bf16_activations = has_bf16_activations(weight->type);
  const int in_pairs = is_in_pairs(bf16_activations);
  i64 max_staged = in_pairs ? 2 * STAGED_K_BLOCKS : STAGED_K_BLOCKS;
  if (matmul->num_tiles == 1) max_staged = 1;

  vec_f32 staged[STAGED_K_BLOCKS * 2 * K_BLOCK_VECTORS];
  WeightSource source = {.reader = reader_at(weight, panel, matmul->first_k_block), .staged = staged};
  source.prefetcher = make_prefetcher(matmul, &source.reader, max_staged);

  if (matmul->num_tiles == 1 && is_packed(weight->type) == PACKS_BY_DEFAULT) {
    const TileKernel lone_tile = bf16_activations ? lone_bf16_tile : lone_f32_tile;
    const i64 num_rows = matmul->args.num_rows;
    const char *x = tile_activations(matmul, 0, num_rows, matmul->first_k_block, matmul->row_bytes);
    lone_tile(num_rows, matmul->end_k_block - matmul->first_k_block, &source, (const float *)x, sums);
    return;
  }

  const TileKernel staged_tile = bf16_activations ? staged_bf16_tile : staged_f32_tile;
  for (i64 first = matmul->first_k_block; first < matmul->end_k_block; first += max_staged) {
    const i64 num_staged = min64(max_staged, matmul->end_k_block - first);
    stage_k_blocks(&source.reader, in_pairs, num_staged, staged);

    i64 first_row = 0;
    for (i64 tile = 0; tile < matmul->num_tiles; tile++) {
      const i64 num_rows = tile_first_row(matmul, tile + 1) - first_row;
      const char *x = tile_activations(matmul, first_row, num_rows, first, matmul->row_bytes);
      staged_tile(num_rows, num_staged, &source, (const float *)x, sums + first_row);
      first_row += num_rows;
    }
  }
}

void multiply_k_tile_with_vectors(const KTileMatmul *matmul, i64 panel, vec_f32 sums[][2]) {
#ifdef FLUSH_SUBNORMALS
  const unsigned saved_modes = _mm_getcsr();
  if (has_bf16_activations(matmul->args.weight.type)) _mm_setcsr(saved_modes | FLUSH_SUBNORMALS);
#endif
  multiply_k_tile(matmul, panel, sums);
#ifdef FLUSH_SUBNORMALS
  _mm_setcsr(saved_modes);
#endif
}
