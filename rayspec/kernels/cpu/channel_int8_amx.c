// Computes out = x @ weight^T + bias for a drafter's 8-bit weights, with AMX's dot products of bytes.
//
// Each row of x is rounded to 16-bit integers, as in matmul.c. AMX multiplies only bytes, so each integer is split as
// 256 * high + low, with a signed high byte and an unsigned low byte. For example, -300 is 256 * -2 + 212. The two
// bytes are multiplied apart. All the sums are exact, so the results have the bits of every other instruction set.
#include "amx.h"
#include "panels.h"

#if WITH_AMX
// A chunk is the inputs that one AMX register holds. Its weights are 16 steps, one in each plane.
#define CHUNK_INPUTS 64
#define STEP_BYTES (2 * CACHE_LINE)
#define PREFETCH_CHUNKS 4

typedef struct {
  LinearArgs args;
  i64 num_chunks;
  i64 num_tiles;
  char *bytes;        // For each tile: [num_chunks, high and low, the tile's rows, CHUNK_INPUTS]
  float *row_scales;  // [num_rows]
} Matmul;

INLINE i64 tile_num_rows(const Matmul *matmul, i64 tile) {
  return min64(AMX_ROWS, matmul->args.num_rows - tile * AMX_ROWS);
}

INLINE char *tile_bytes(const Matmul *matmul, i64 tile) {
  return matmul->bytes + tile * AMX_ROWS * matmul->num_chunks * 2 * CHUNK_INPUTS;
}

// Rounds one row to 16-bit integers, and stores their high and low bytes apart.
static void split_row(const void *context, i64 row) {
  const Matmul *matmul = context;
  const i64 inputs = matmul->args.weight.inputs;
  const i64 tile = row / AMX_ROWS;
  const i64 num_rows = tile_num_rows(matmul, tile);
  const float *x = matmul->args.x + row * inputs;
  const float scale = int16_scale(x, inputs);
  matmul->row_scales[row] = scale;

  char *row_start = tile_bytes(matmul, tile) + row % AMX_ROWS * CHUNK_INPUTS;
  for (i64 k = 0; k < matmul->num_chunks * CHUNK_INPUTS; k += LANES) {
    const vec_i32 integers = round_to_int16(load_partial(x + k, inputs - k, 0), scale);
    char *high = row_start + k / CHUNK_INPUTS * 2 * num_rows * CHUNK_INPUTS + k % CHUNK_INPUTS;
    char *low = high + num_rows * CHUNK_INPUTS;
    _mm_storeu_si128((void *)high, _mm512_cvtepi32_epi8((__m512i)(integers >> 8)));
    _mm_storeu_si128((void *)low, _mm512_cvtepi32_epi8((__m512i)integers));
  }
}

// Joins the sums of the high and the low bytes, scales them, adds the bias, and writes one tile's results.
INLINE void write_results(const Matmul *matmul, i64 panel, i64 tile, i64 num_rows) {
  const Weight *weight = &matmul->args.weight;
  vec_f32 sums[2 * AMX_ROWS][2];
  amx_store_sums(2 * AMX_ROWS, sums);

  for (int v = 0; v < 2; v++) {
    const i64 output = panel * PANEL_WIDTH + v * LANES;
    const i64 remaining = weight->outputs - output;
    const vec_f32 channel_scales = load_partial((const float *)weight->scales + output, remaining, 1);
    vec_f32 bias = splat(0);
    if (weight->bias) bias = load_partial(weight->bias + output, remaining, 0);

    for (i64 i = 0; i < num_rows; i++) {
      const i64 row = tile * AMX_ROWS + i;
      const vec_u32 high_sums = (vec_u32)sums[i][v];
      const vec_u32 low_sums = (vec_u32)sums[AMX_ROWS + i][v];
      const vec_f32 sum = to_f32((vec_i32)((high_sums << 8) + low_sums));
      const vec_f32 result = sum * channel_scales * matmul->row_scales[row] + bias;
      store_partial(matmul->args.out + row * weight->outputs + output, result, remaining);
    }
  }
}

// Registers 0 and 1 hold the sums of the high bytes, and registers 2 and 3 those of the low bytes. Registers 4 and 5
// hold the high and the low bytes themselves, and registers 6 and 7 hold the two halves of the panel.
static void multiply_panel(const void *context, i64 panel) {
  const Matmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  const char *panel_start = weight->panels + panel * matmul->num_chunks * STEP_BYTES;
  const i64 plane_size = weight->plane_bytes;

  // Several tiles reread this panel from the cache, so they prefetch the next panel.
  i64 prefetch_distance = PREFETCH_CHUNKS * STEP_BYTES;
  if (matmul->num_tiles > 1) prefetch_distance += matmul->num_chunks * STEP_BYTES;

  amx_configure();
  for (i64 tile = 0; tile < matmul->num_tiles; tile++) {
    const i64 num_rows = tile_num_rows(matmul, tile);
    const char *w = panel_start;
    const char *x = tile_bytes(matmul, tile);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);

    for (i64 chunk = 0; chunk < matmul->num_chunks; chunk++) {
      // Each tile prefetches its own share of the planes.
      for (i64 plane = tile; plane < AMX_ROWS; plane += matmul->num_tiles) {
        prefetch_l2(w + plane * plane_size + prefetch_distance);
        prefetch_l2(w + plane * plane_size + prefetch_distance + CACHE_LINE);
      }
      amx_load(6, w, plane_size);
      amx_load(4, x, CHUNK_INPUTS);
      amx_dot_i8_i8(0, 4, 6);
      amx_load(7, w + CACHE_LINE, plane_size);
      amx_dot_i8_i8(1, 4, 7);
      amx_load(5, x + num_rows * CHUNK_INPUTS, CHUNK_INPUTS);
      amx_dot_u8_i8(2, 5, 6);
      amx_dot_u8_i8(3, 5, 7);
      w += STEP_BYTES;
      x += 2 * num_rows * CHUNK_INPUTS;
    }
    write_results(matmul, panel, tile, num_rows);
  }
}

void channel_int8_linear_with_amx(const LinearArgs *args) {
  const i64 num_rows = args->num_rows;
  Matmul matmul = {
      .args = *args,
      .num_chunks = ceil_div(args->weight.inputs, CHUNK_INPUTS),
      .num_tiles = ceil_div(num_rows, AMX_ROWS),
  };

  // AMX always reads AMX_ROWS rows, so the buffer goes on beyond the last tile.
  const i64 buffer_bytes = (2 * num_rows * matmul.num_chunks + AMX_ROWS) * CHUNK_INPUTS;
  matmul.bytes = scratch(SCRATCH_KERNEL, buffer_bytes + num_rows * sizeof(float));
  matmul.row_scales = (float *)(matmul.bytes + buffer_bytes);

  parallel_for(split_row, &matmul, num_rows, num_rows * args->weight.inputs * 4);
  parallel_for(multiply_panel, &matmul, num_panels(args->weight.outputs), linear_work(args));
}
#endif
