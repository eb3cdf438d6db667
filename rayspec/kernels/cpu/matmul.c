// Computes out = x @ weight^T + bias, for a weight that is stored in panels.
//
// The rows of x are cut into tiles, and a thread multiplies one panel by every tile. Each output is a single chain of
// fused multiply-adds in input order, whichever tile computes it. With 16-bit integer activations, which only drafters
// use, the sum is exact.
#include "unpack.h"

// A lone tile prefetches this many bytes ahead, over all the planes. The values were tuned on Zen 4 and on Zen 3.
#define PREFETCH_BYTES (LANES == 16 ? 10240 : 3072)

// `multiply_two_panels` prefetches this many bytes ahead in each plane. The value was tuned on Zen 3.
#define TWO_PANEL_PREFETCH_BYTES 256

#define INTERLEAVE_INPUTS 256

typedef struct {
  LinearArgs args;
  i64 num_tiles;
  // Each tile's activations are stored as [num_steps, the tile's rows]. So a tile of rows a, b and c reads
  // a0 b0 c0 a1 b1 c1 ... in order. With integer activations, an element is a pair of 16-bit integers.
  float *interleaved;
  float *row_scales;  // [num_rows], for integer activations.
} Matmul;

// The rows are shared out evenly. For example, 13 rows make tiles of 6 and 7 rows, and not of 12 and 1.
INLINE i64 tile_first_row(const Matmul *matmul, i64 tile) { return matmul->args.num_rows * tile / matmul->num_tiles; }
INLINE i64 tile_num_rows(const Matmul *matmul, i64 tile) {
  return tile_first_row(matmul, tile + 1) - tile_first_row(matmul, tile);
}

// ---- Preparing the activations ----

static void interleave_tile(const void *context, i64 tile) {
  const Matmul *matmul = context;
  const Weight *weight = &matmul->args.weight;
  const i64 inputs = weight->inputs;
  const i64 first_row = tile_first_row(matmul, tile);
  const i64 num_rows = tile_num_rows(matmul, tile);
  const float *x = matmul->args.x + first_row * inputs;
  float *interleaved = matmul->interleaved + first_row * weight->num_steps;

  const int32_t *order = weight->order;
  if (order) {
    for (i64 k = 0; k < weight->num_steps; k++) {
      for (i64 row = 0; row < num_rows; row++) {
        const int is_padding = order[k] < 0;
        interleaved[k * num_rows + row] = is_padding ? 0 : x[row * inputs + order[k]];
      }
    }
    return;
  }

  // Take a few inputs at a time, so that the lines that are being written stay in the L1 cache.
  for (i64 start = 0; start < inputs; start += INTERLEAVE_INPUTS) {
    const i64 end = min64(start + INTERLEAVE_INPUTS, inputs);
    for (i64 row = 0; row < num_rows; row++) {
      for (i64 k = start; k < end; k++) interleaved[k * num_rows + row] = x[row * inputs + k];
    }
  }
}

// Rounds a tile's rows to 16-bit integers, and interleaves them in pairs of inputs.
static void quantise_tile(const void *context, i64 tile) {
  const Matmul *matmul = context;
  const i64 inputs = matmul->args.weight.inputs;
  const i64 first_row = tile_first_row(matmul, tile);
  const i64 num_rows = tile_num_rows(matmul, tile);
  int16_t *interleaved = (int16_t *)(matmul->interleaved + first_row * matmul->args.weight.num_steps);

  for (i64 row = 0; row < num_rows; row++) {
    const float *x = matmul->args.x + (first_row + row) * inputs;
    const float scale = int16_scale(x, inputs);
    matmul->row_scales[first_row + row] = scale;

    for (i64 k = 0; k < inputs; k += LANES) {
      const vec_i32 integers = round_to_int16(load_partial(x + k, inputs - k, 0), scale);
      for (i64 lane = 0; lane < LANES && k + lane < inputs; lane += 2) {
        int16_t *pair = interleaved + (k + lane) * num_rows + 2 * row;
        pair[0] = integers[lane];
        pair[1] = integers[lane + 1];
      }
    }
  }
}

// ---- Multiplying ----

// Multiplies one step of a panel by each row's activation in `x`, and adds the products to the rows' sums. `group` and
// `scales` matter only for a grouped type.
INLINE void multiply_step(const int type, const int num_rows, const Weight *weight, i64 group, const float *scales,
                          const char *step, const float *x, vec_f32 sums[][2]) {
  vec_f32 low, high;
  unpack_step(type, step, &low, &high);
  if (has_zero_points(type)) {
    const float *offsets = weight->offsets + group * PANEL_WIDTH;
    low = fmadd(low, load(scales), load(offsets));
    high = fmadd(high, load(scales + LANES), load(offsets + LANES));
  } else if (is_grouped(type)) {
    low *= load(scales);
    high *= load(scales + LANES);
  }

  UNROLL for (int row = 0; row < num_rows; row++) {
    if (has_int16_activations(type)) {
      const vec_i16 pair = (vec_i16)((vec_i32){0} + ((const int32_t *)x)[row]);
      sums[row][0] = (vec_f32)accumulate_i16_pairs((vec_i32)sums[row][0], pair, (vec_i16)low);
      sums[row][1] = (vec_f32)accumulate_i16_pairs((vec_i32)sums[row][1], pair, (vec_i16)high);
    } else {
      sums[row][0] = accumulate(sums[row][0], splat(x[row]), low);
      sums[row][1] = accumulate(sums[row][1], splat(x[row]), high);
    }
  }
}

// Scales integer sums, adds the bias, and writes one tile's results for one panel.
static void write_results(const Matmul *matmul, float results[][PANEL_WIDTH], i64 first_row, i64 num_rows, i64 panel) {
  const Weight *weight = &matmul->args.weight;
  const int sums_are_integers = has_int16_activations(weight->type);

  for (i64 channel = 0; channel < PANEL_WIDTH; channel += LANES) {
    const i64 output = panel * PANEL_WIDTH + channel;
    const i64 remaining = weight->outputs - output;
    vec_f32 bias = splat(0);
    if (weight->bias) bias = load_partial(weight->bias + output, remaining, 0);

    for (i64 row = 0; row < num_rows; row++) {
      vec_f32 sum = load(results[row] + channel);
      if (sums_are_integers) {
        const vec_f32 channel_scales = load_partial((const float *)weight->scales + output, remaining, 1);
        sum = to_f32((vec_i32)sum) * channel_scales * matmul->row_scales[first_row + row];
      }
      store_partial(matmul->args.out + (first_row + row) * weight->outputs + output, sum + bias, remaining);
    }
  }
}

// Multiplies one tile by one panel. `type` and `num_rows` are constants.
INLINE void multiply_tile(const int type, const int num_rows, const Matmul *matmul, i64 panel, i64 tile) {
  const Weight *weight = &matmul->args.weight;
  const int step_size = step_bytes(type);
  const int turn_steps = steps_per_turn(type);
  const int turn_size = turn_steps * step_size;
  const int planes = num_planes(type);
  const i64 first_row = tile_first_row(matmul, tile);
  const i64 panel_size = panel_bytes(type, weight->num_steps);
  const i64 plane_size = weight->plane_bytes;
  const char *w = weight->panels + panel * panel_size;
  const float *x = matmul->interleaved + first_row * weight->num_steps;

  // A lone tile prefetches just ahead of itself. Several tiles reread this panel from the cache, and each of them
  // prefetches its own part of the next panel, which keeps memory busy while they compute. That part is shorter than
  // the panel, so the distance shrinks as the tile goes on.
  const i64 distance_shrink = turn_size - ceil_div(turn_size, matmul->num_tiles);
  i64 prefetch_distance;
  if (matmul->num_tiles == 1) prefetch_distance = PREFETCH_BYTES / planes;
  else prefetch_distance = panel_size + tile * panel_size / matmul->num_tiles;

  vec_f32 sums[MAX_TILE_ROWS][2];
  UNROLL for (int row = 0; row < num_rows; row++) {
    sums[row][0] = splat(0);
    sums[row][1] = splat(0);
  }

  // A type without groups is treated as one group of all the steps.
  const i64 group_size = is_grouped(type) ? weight->group_size : weight->num_steps;
  const i64 num_groups = weight->num_steps / group_size;
  for (i64 group = panel * num_groups; group < (panel + 1) * num_groups; group++) {
    float scale_buffer[PANEL_WIDTH];
    const float *scales = unpack_group_scales(type, weight, group, scale_buffer);

    i64 steps_left = group_size;
    while (steps_left >= planes * turn_steps) {
      NO_UNROLL for (int plane = 0; plane < planes; plane++) {
        prefetch_l2(w + prefetch_distance);
        if (step_size > CACHE_LINE) prefetch_l2(w + prefetch_distance + CACHE_LINE);
        if (num_rows > 10) __builtin_prefetch(x + 256);  // A prompt's activations outgrow the L2 cache.
        UNROLL for (int k = 0; k < turn_steps; k++) {
          multiply_step(type, num_rows, weight, group, scales, w + k * step_size, x, sums);
          x += num_rows;
        }
        w += plane_size;
      }
      steps_left -= planes * turn_steps;
      w += turn_size - planes * plane_size;  // Go back to the first plane, one turn further on.
      prefetch_distance -= distance_shrink;
    }

    NO_UNROLL for (i64 k = 0; k < steps_left; k++) {
      multiply_step(type, num_rows, weight, group, scales, w + step_offset(type, plane_size, k), x, sums);
      x += num_rows;
    }
  }

  float results[MAX_TILE_ROWS][PANEL_WIDTH];
  UNROLL for (int row = 0; row < num_rows; row++) {
    store(results[row], sums[row][0]);
    store(results[row] + LANES, sums[row][1]);
  }
  write_results(matmul, results, first_row, num_rows, panel);
}

INLINE void multiply_panel(const int type, const Matmul *matmul, i64 panel) {
#define TILE_CASE(num_rows)                                                                                  \
  case num_rows:                                                                                             \
    if (num_rows <= MAX_TILE_ROWS) multiply_tile(type, min64(num_rows, MAX_TILE_ROWS), matmul, panel, tile); \
    break;

  for (i64 tile = 0; tile < matmul->num_tiles; tile++) {
    switch (tile_num_rows(matmul, tile)) { FOR_EACH_TILE_SIZE(TILE_CASE) }
  }
}

// A single row has only two chains of additions in a panel. With narrow vectors, waiting for those additions takes
// longer than reading fast memory. So a single row of a 16-bit type multiplies two panels at once.
INLINE int pairs_up_panels(int type) { return LANES < 16 && WEIGHT_TRAITS[type].bits == 16; }

// Multiplies a single row by `panel`, and by the panel at the same place in the second half of the weight.
INLINE void multiply_two_panels(const int type, const Matmul *matmul, i64 panel) {
  const Weight *weight = &matmul->args.weight;
  const int step_size = step_bytes(type);
  const int turn_steps = steps_per_turn(type);

  // With an odd number of panels, one panel has no partner, and is multiplied twice.
  const i64 num_pairs = ceil_div(weight->outputs, 2 * PANEL_WIDTH);
  const int has_partner = (panel + num_pairs) * PANEL_WIDTH < weight->outputs;
  const i64 panels_apart = has_partner ? num_pairs : 0;

  const i64 panel_size = panel_bytes(type, weight->num_steps);
  const i64 plane_size = weight->plane_bytes;
  const char *w = weight->panels + panel * panel_size;
  const float *x = matmul->interleaved;
  vec_f32 sums[2][2] = {0};

  i64 steps_left = weight->num_steps;
  while (steps_left >= NUM_PLANES * turn_steps) {
    NO_UNROLL for (int plane = 0; plane < NUM_PLANES; plane++) {
      UNROLL for (int side = 0; side < 2; side++) {
        const char *turn = w + side * panels_apart * panel_size;
        prefetch_l2(turn + TWO_PANEL_PREFETCH_BYTES);
        UNROLL for (int k = 0; k < turn_steps; k++) {
          multiply_step(type, 1, weight, 0, NULL, turn + k * step_size, x + k, sums + side);
        }
      }
      w += plane_size;
      x += turn_steps;
    }
    steps_left -= NUM_PLANES * turn_steps;
    w += turn_steps * step_size - NUM_PLANES * plane_size;
  }

  for (int side = 0; side < 2; side++) {
    const char *tail = w + side * panels_apart * panel_size;
    NO_UNROLL for (i64 k = 0; k < steps_left; k++) {
      multiply_step(type, 1, weight, 0, NULL, tail + step_offset(type, plane_size, k), x + k, sums + side);
    }
    float results[1][PANEL_WIDTH];
    store(results[0], sums[side][0]);
    store(results[0] + LANES, sums[side][1]);
    write_results(matmul, results, 0, 1, panel + side * panels_apart);
  }
}

// ---- Choosing the kernel ----

INLINE int uses_integer_amx(int type) { return WITH_AMX && has_int16_activations(type); }

// Each row of the table gets its own copies of the two kernels, in which the type is a constant.
#define DEFINE_TASKS(TYPE, name)                                          \
  static void multiply_panel_##name(const void *matmul, i64 panel) {      \
    if (!uses_integer_amx(TYPE)) multiply_panel(TYPE, matmul, panel);     \
  }                                                                       \
  static void multiply_two_panels_##name(const void *matmul, i64 panel) { \
    if (pairs_up_panels(TYPE)) multiply_two_panels(TYPE, matmul, panel);  \
  }
FOR_EACH_PANEL_TYPE(DEFINE_TASKS)

#define TASKS_ROW(TYPE, name) [TYPE] = {multiply_panel_##name, multiply_two_panels_##name},
static const struct {
  Task one_panel;
  Task two_panels;
} TASKS[NUM_WEIGHT_TYPES] = {FOR_EACH_PANEL_TYPE(TASKS_ROW)};

void linear(const LinearArgs *args) {
  const Weight *weight = &args->weight;
  const int type = weight->type;
  const i64 num_rows = args->num_rows;
  if (is_block_type(type) && weight->int8_activations) return quant_block_linear_in_int8(args);
  if (is_block_type(type)) return quant_block_linear_in_f32(args);
  if (is_in_k_blocks(type)) return linear_in_k_tiles(args);
#if WITH_AMX
  if (uses_integer_amx(type)) return channel_int8_linear_with_amx(args);
#endif

  // A single row of floats, in its own order, is already interleaved.
  Matmul matmul = {.args = *args, .num_tiles = ceil_div(num_rows, MAX_TILE_ROWS), .interleaved = (float *)args->x};
  if (num_rows > 1 || weight->order || has_int16_activations(type)) {
    matmul.interleaved = scratch(SCRATCH_KERNEL, num_rows * (weight->num_steps + 1) * sizeof(float));
    matmul.row_scales = matmul.interleaved + num_rows * weight->num_steps;
    const Task prepare_tile = has_int16_activations(type) ? quantise_tile : interleave_tile;
    parallel_for(prepare_tile, &matmul, matmul.num_tiles, num_rows * weight->inputs * 4);
  }

  if (num_rows == 1 && pairs_up_panels(type)) {
    parallel_for(TASKS[type].two_panels, &matmul, ceil_div(weight->outputs, 2 * PANEL_WIDTH), linear_work(args));
  } else {
    parallel_for(TASKS[type].one_panel, &matmul, num_panels(weight->outputs), linear_work(args));
  }
}
EXPORT_KERNEL(linear, LinearArgs);
