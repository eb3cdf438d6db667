// Computes out = x @ weight^T + bias, for a weight of a block type and int8 activations. See int8_matmul.h.
//
// A thread takes one panel. It stages a batch of the panel's groups, multiplies every tile of rows by that batch, and
// goes on to the next batch. With few rows, each tile reads the whole panel itself, and nothing is staged.
#include "int8_matmul.h"

// The next two values were tuned on Zen 5 for 16 lanes, and on Zen 3 for 8.
#define PREFETCH_BYTES (LANES == 16 ? 16384 : 4096)

// With few rows, memory is the limit, and nothing is prefetched while groups are staged. So the batches are short.
#define STAGED_GROUPS_PER_ROW (LANES == 16 ? 2 : 4)

// AMX takes as long for one row as for sixteen, so it multiplies only batches of at least this many rows.
#define MIN_AMX_ROWS 12

typedef struct {
  LinearArgs args;
  i64 uses_amx;
  i64 num_tiles;
  i64 batch_groups;
  // The activations are in the order in which a panel reads them: [batches, tiles, a batch's groups, a tile's rows].
  Int8Group *x;
} Int8Matmul;

// The rows are shared out evenly among the tiles.
INLINE i64 tile_first_row(const Int8Matmul *matmul, i64 tile) {
  return matmul->args.num_rows * tile / matmul->num_tiles;
}

// ---- Rounding the activations ----

// Returns the largest magnitude in a group. The bits are compared as integers, so that a NaN wins, and is not lost.
INLINE float group_peak(const float *x) {
  int32_t peak_bits = 0;
  for (int i = 0; i < GROUP_INPUTS; i++) {
    const int32_t magnitude_bits = ((const int32_t *)x)[i] & INT32_MAX;
    if (magnitude_bits > peak_bits) peak_bits = magnitude_bits;
  }
  float peak;
  memcpy(&peak, &peak_bits, sizeof peak);
  return peak;
}

// Returns the start of the integer sums over `count` of a group's codes. See `Int8Group`.
INLINE int32_t start_of_sum(int type, const int8_t *codes, const int count) {
  int32_t first_pairs = 0;
  int32_t last_pairs = 0;
  for (int i = 0; i < count; i += STEP_INPUTS) {
    first_pairs += codes[i] + codes[i + 1];
    last_pairs += codes[i + 2] + codes[i + 3];
  }
  if (dot_method(type) != DOT_16_BITS) return -zero_code(type) * (first_pairs + last_pairs);

  const uint32_t low_lane = (uint16_t)(-zero_code(type) * first_pairs);
  const uint32_t high_lane = (uint16_t)(-zero_code(type) * last_pairs);
  return low_lane | high_lane << 16;
}

INLINE void round_group(int type, const float *restrict x, Int8Group *restrict group) {
  float peak = group_peak(x);
  if (peak < SMALLEST_PEAK) peak = SMALLEST_PEAK;
  const float inverse_scale = INT8_MAX / peak;

  int32_t sum = 0;
  for (int i = 0; i < GROUP_INPUTS; i++) {
    const float in_low_bits = x[i] * inverse_scale + ROUNDING_MAGIC;
    int32_t bits;
    memcpy(&bits, &in_low_bits, sizeof bits);
    group->codes[i] = (int8_t)bits;
    sum += (int8_t)bits;
  }
  group->scale = peak / INT8_MAX;
  group->sum = sum;

  if (has_half_groups(type)) {
    group->starts[0] = start_of_sum(type, group->codes, GROUP_INPUTS / 2);
    group->starts[1] = start_of_sum(type, group->codes + GROUP_INPUTS / 2, GROUP_INPUTS / 2);
  } else if (dot_method(type) == DOT_16_BITS) {
    group->starts[0] = start_of_sum(type, group->codes, GROUP_INPUTS);
  } else {
    group->starts[0] = -zero_code(type) * sum;
  }
}

static void round_tile(const void *context, i64 tile) {
  const Int8Matmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  const i64 first_row = tile_first_row(matmul, tile);
  const i64 num_rows = tile_first_row(matmul, tile + 1) - first_row;

  for (i64 row = 0; row < num_rows; row++) {
    const float *x = matmul->args.x + (first_row + row) * weight->inputs;
    for (i64 first = 0; first < num_groups(weight); first += matmul->batch_groups) {
      const i64 count = min64(matmul->batch_groups, num_groups(weight) - first);
      Int8Group *rounded = matmul->x + first * matmul->args.num_rows + first_row * count + row;

      for (i64 i = 0; i < count; i++) {
        const i64 column = (first + i) * GROUP_INPUTS;
        float gathered[GROUP_INPUTS];
        if (weight->order) gather_columns(weight, x, column, GROUP_INPUTS, gathered);
        round_group(weight->type, weight->order ? gathered : x + column, rounded + i * num_rows);
      }
    }
  }
}

// ---- Multiplying ----

static void multiply_panel(const void *context, i64 panel) {
  const Int8Matmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  const i64 num_rows = matmul->args.num_rows;
  vec_f32(*sums)[2] = scratch(SCRATCH_ITEM, num_rows * sizeof *sums);
  memset(sums, 0, num_rows * sizeof *sums);
  if (matmul->uses_amx) configure_amx_for_groups(weight->type);

  StagedGroup staged[MAX_STAGED_GROUPS];
  BlockReader reader = block_reader_at(weight, panel);
  Int8Tile tile = {.staged = staged, .x = matmul->x};
  tile.pacer.bytes_per_group = ceil_div(quant_block_panel_bytes(weight), num_groups(weight) * matmul->num_tiles);

  for (i64 first = 0; first < num_groups(weight); first += matmul->batch_groups) {
    tile.num_groups = min64(matmul->batch_groups, num_groups(weight) - first);
    const int is_last_batch = first + tile.num_groups == num_groups(weight);
    stage_groups(weight, &reader, tile.num_groups, staged);
    tile.pacer.next = reader.next + PREFETCH_BYTES;

    i64 first_row = 0;
    for (i64 index = 0; index < matmul->num_tiles; index++) {
      tile.num_rows = tile_first_row(matmul, index + 1) - first_row;
      tile.sums = sums + first_row;
      if (matmul->uses_amx) multiply_int8_tile_with_amx(weight->type, &tile);
      else multiply_int8_tile_with_vectors(weight->type, &tile);
      // Each tile is written as soon as it is whole, so that its cache misses overlap with the next tile's products.
      if (is_last_batch) write_sums(&matmul->args, panel, first_row, tile.num_rows, tile.sums);
      tile.x += tile.num_groups * tile.num_rows;
      first_row += tile.num_rows;
    }
  }
}

static void multiply_panel_unstaged(const void *context, i64 panel) {
  const Int8Matmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  vec_f32 sums[INT8_TILE_ROWS][2];
  Int8Tile tile = {.x = matmul->x, .sums = sums, .num_groups = num_groups(weight)};
  tile.pacer.bytes_per_group = ceil_div(quant_block_panel_bytes(weight), num_groups(weight) * matmul->num_tiles);

  // Several tiles read the same panel, so between them they fetch the next panel.
  tile.pacer.next = block_reader_at(weight, panel + (matmul->num_tiles > 1)).next + PREFETCH_BYTES;

  i64 first_row = 0;
  for (i64 index = 0; index < matmul->num_tiles; index++) {
    tile.num_rows = tile_first_row(matmul, index + 1) - first_row;
    multiply_int8_tile_unstaged(weight, panel, &tile);
    write_sums(&matmul->args, panel, first_row, tile.num_rows, sums);
    tile.x += tile.num_groups * tile.num_rows;
    first_row += tile.num_rows;
  }
}

// Without staging, each tile unpacks the codes again. That is cheap for 4 and 8 bits, as measured with AVX2.
INLINE i64 max_unstaged_tiles(int type) {
  if (!WITH_UNSTAGED_KERNEL) return 0;
  const int bits = WEIGHT_TRAITS[type].bits;
  return LANES == 8 && (bits == 4 || bits == 8) ? 3 : 1;
}

void quant_block_linear_in_int8(const LinearArgs *args) {
  const Weight *weight = &args->weight;
  const i64 num_rows = args->num_rows;
  const int uses_amx = WITH_AMX && num_rows >= MIN_AMX_ROWS;
  Int8Matmul matmul = {
      .args = *args,
      .uses_amx = uses_amx,
      .num_tiles = ceil_div(num_rows, uses_amx ? AMX_ROWS : INT8_TILE_ROWS),
      .batch_groups = min64(MAX_STAGED_GROUPS, STAGED_GROUPS_PER_ROW * max64(1, num_rows)),
  };

  const int is_staged = uses_amx || matmul.num_tiles > max_unstaged_tiles(weight->type);
  if (!is_staged) matmul.batch_groups = num_groups(weight);

  // AMX always reads AMX_ROWS rows, so the buffer goes on beyond the last tile.
  matmul.x = scratch(SCRATCH_KERNEL, (num_rows * num_groups(weight) + AMX_ROWS) * sizeof(Int8Group));
  parallel_for(round_tile, &matmul, matmul.num_tiles, num_rows * weight->inputs * 4);
  const Task task = is_staged ? multiply_panel : multiply_panel_unstaged;
  parallel_for(task, &matmul, num_panels(weight->outputs), linear_work(args));
}
