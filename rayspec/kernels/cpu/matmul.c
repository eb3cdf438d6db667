// out = x @ weight^T, on weights packed in panels.
//
// Each output is a single chain of fused multiply-adds in input order, whatever tile computes it. With INT8 weights,
// which only drafters have, each row is rounded to 16-bit integers, and the sum is exact.
#include "panels.h"

#define STREAM_AHEAD (LANES == 16 ? 10240 : 3072)  // bytes over all planes; tuned on Zen 4 and on Zen 3
#define PAIR_AHEAD 256                              // bytes in each plane; tuned on Zen 3

typedef struct {
  Linear linear;
  i64 tiles;
  float *interleaved;  // for each tile, [width, its rows]
  float *row_scales;   // for INT8
} Product;

INLINE i64 tile_start(const Product *p, i64 tile) { return p->linear.rows * tile / p->tiles; }

static void interleave(const void *context, i64 tile) {
  const Product *p = context;
  i64 inputs = p->linear.weight.inputs, first = tile_start(p, tile), rows = tile_start(p, tile + 1) - first;
  const float *from = p->linear.x + first * inputs;
  const int32_t *order = p->linear.weight.order;
  float *to = p->interleaved + first * p->linear.weight.width;
  if (order) {
    for (i64 k = 0; k < p->linear.weight.width; k++)
      for (i64 row = 0; row < rows; row++) to[k * rows + row] = order[k] < 0 ? 0 : from[row * inputs + order[k]];
    return;
  }
  for (i64 start = 0; start < inputs; start += 256)
    for (i64 row = 0; row < rows; row++)
      for (i64 k = start, end = smaller(start + 256, inputs); k < end; k++) to[k * rows + row] = from[row * inputs + k];
}

// Rounds a tile's rows to 16-bit integers and interleaves them.
static void quantise(const void *context, i64 tile) {
  const Product *p = context;
  const i64 inputs = p->linear.weight.inputs, first = tile_start(p, tile), rows = tile_start(p, tile + 1) - first;
  int16_t *to = (int16_t *)(p->interleaved + first * p->linear.weight.width);
  for (i64 row = 0; row < rows; row++) {
    const float *from = p->linear.x + (first + row) * inputs;
    const float scale = p->row_scales[first + row] = integer_scale(from, inputs);
    for (i64 k = 0; k < inputs; k += LANES) {
      ints rounded = to_integers(load_some(from + k, inputs - k, 0), scale);
      for (i64 i = 0; i < LANES && k + i < inputs; i += 2)
        to[(k + i) * rows + 2 * row] = rounded[i], to[(k + i) * rows + 2 * row + 1] = rounded[i + 1];
    }
  }
}

// Adds the products of one step of one panel to each row's sums.
INLINE void add_products(const int storage, const int rows, const Weight *weight, i64 group, const float *scales,
                         const char *w, const float *x, floats sums[][2]) {
  floats low, high;
  widen(storage, w, &low, &high);
  if (storage == INT4) {
    const float *offsets = weight->offsets + group * PANEL;
    low = fused(low, load(scales), load(offsets)), high = fused(high, load(scales + LANES), load(offsets + LANES));
  } else if (is_grouped(storage)) {
    low *= load(scales), high *= load(scales + LANES);
  }
  UNROLL for (int row = 0; row < rows; row++) {
    if (storage == INT8) {
      shorts pair = (shorts)((ints){0} + ((const int32_t *)x)[row]);
      sums[row][0] = (floats)accumulate_pairs((ints)sums[row][0], pair, (shorts)low);
      sums[row][1] = (floats)accumulate_pairs((ints)sums[row][1], pair, (shorts)high);
    } else {
      sums[row][0] = accumulate(sums[row][0], splat(x[row]), low);
      sums[row][1] = accumulate(sums[row][1], splat(x[row]), high);
    }
  }
}

// A group's scales for one panel, as they multiply what `widen` gives. They may be put in `room`.
INLINE const float *scales_of(const int storage, const Weight *weight, i64 group, float *room) {
  if (storage != FP4 && storage != FP8) return is_grouped(storage) ? weight->scales + group * PANEL : NULL;
  for (i64 lane = 0, at = group * PANEL; lane < PANEL; lane += LANES, at += LANES)
    if (storage == FP8) store(room + lane, load(weight->scales + at) * 256);
    else store(room + lane, (floats)((load_bytes((const char *)weight->scales + at) & 255) << 23));
  return room;
}

static void write_panel(const Product *p, float results[][PANEL], i64 first, i64 rows, i64 panel) {
  const Weight *weight = &p->linear.weight;
  for (i64 lane = 0; lane < PANEL; lane += LANES) {
    i64 column = panel * PANEL + lane, left = weight->outputs - column;
    floats bias = weight->bias ? load_some(weight->bias + column, left, 0) : splat(0);
    for (i64 row = 0; row < rows; row++) {
      floats sum = load(results[row] + lane);
      if (weight->storage == INT8)
        sum = to_floats((ints)sum) * load_some(weight->scales + column, left, 1) * p->row_scales[first + row];
      store_some(p->linear.out + (first + row) * weight->outputs + column, sum + bias, left);
    }
  }
}

INLINE void multiply_tile(const int storage, const int rows, const Product *p, i64 panel, i64 tile) {
  const Weight *weight = &p->linear.weight;
  const int step = step_bytes(storage), steps = steps_a_turn(storage), planes = planes_of(storage);
  const i64 first = tile_start(p, tile), stride = panel_bytes(storage, weight->width), plane = weight->plane_bytes;
  const char *w = weight->panels + panel * stride;
  const float *x = p->interleaved + first * weight->width;
  // A lone tile fetches just ahead of itself. Several tiles reread this panel from the cache, and each
  // fetches its part of the next one, which keeps memory busy while they compute.
  const i64 falling_back = steps * step - divide_up(steps * step, p->tiles);
  i64 ahead = p->tiles == 1 ? STREAM_AHEAD / planes : stride + tile * stride / p->tiles;

  floats sums[TILE_ROWS][2];
  UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
  const i64 group_size = is_grouped(storage) ? weight->group_size : weight->width, groups = weight->width / group_size;
  for (i64 group = panel * groups; group < (panel + 1) * groups; group++) {
    float room[PANEL];
    const float *scales = scales_of(storage, weight, group, room);
    i64 left = group_size;
    for (; left >= planes * steps; left -= planes * steps, w += steps * step - planes * plane, ahead -= falling_back)
      ROLL for (int turn = 0; turn < planes; turn++, w += plane) {
        __builtin_prefetch(w + ahead, 0, 2);
        if (step > LINE) __builtin_prefetch(w + ahead + LINE, 0, 2);
        if (rows > 10) __builtin_prefetch(x + 256);  // a prompt's rows outgrow the L2 cache
        UNROLL for (int k = 0; k < steps; k++, x += rows)
          add_products(storage, rows, weight, group, scales, w + k * step, x, sums);
      }
    ROLL for (i64 k = 0; k < left; k++, x += rows)
      add_products(storage, rows, weight, group, scales, w + step_offset(storage, plane, k), x, sums);
  }

  float results[TILE_ROWS][PANEL];
  UNROLL for (int row = 0; row < rows; row++) store(results[row], sums[row][0]), store(results[row] + LANES, sums[row][1]);
  write_panel(p, results, first, rows, panel);
}

// A lone row has only two chains in a panel. With narrow vectors, waiting for their additions is slower than fast memory.
// So it takes a panel from each half of the weight at once.
INLINE void multiply_pair(const int storage, const Product *p, i64 panel) {
  const Weight *weight = &p->linear.weight;
  const int step = step_bytes(storage), steps = steps_a_turn(storage);
  const i64 half = divide_up(weight->outputs, 2 * PANEL), apart = (panel + half) * PANEL < weight->outputs ? half : 0;
  const i64 stride = panel_bytes(storage, weight->width), plane = weight->plane_bytes;
  const char *w = weight->panels + panel * stride;
  const float *x = p->interleaved;
  floats sums[2][2] = {0};
  i64 left = weight->width;
  for (; left >= PLANES * steps; left -= PLANES * steps, w += steps * step - PLANES * plane)
    ROLL for (int turn = 0; turn < PLANES; turn++, w += plane, x += steps)
      UNROLL for (int side = 0; side < 2; side++) {
        const char *own = w + side * apart * stride;
        __builtin_prefetch(own + PAIR_AHEAD, 0, 2);
        UNROLL for (int k = 0; k < steps; k++) add_products(storage, 1, weight, 0, NULL, own + k * step, x + k, sums + side);
      }
  for (int side = 0; side < 2; side++) {
    const char *own = w + side * apart * stride;
    ROLL for (i64 k = 0; k < left; k++)
      add_products(storage, 1, weight, 0, NULL, own + step_offset(storage, plane, k), x + k, sums + side);
    float results[1][PANEL];
    store(results[0], sums[side][0]), store(results[0] + LANES, sums[side][1]);
    write_panel(p, results, 0, 1, panel + side * apart);
  }
}

static void bfloat16_pair(const void *p, i64 panel) { multiply_pair(BFLOAT16, p, panel); }
static void float16_pair(const void *p, i64 panel) { multiply_pair(FLOAT16, p, panel); }

#define TILE_OF(rows) \
  case rows: \
    if (rows <= TILE_ROWS) multiply_tile(storage, smaller(rows, TILE_ROWS), p, panel, tile); \
    break;

INLINE void multiply_panel(const int storage, const Product *p, i64 panel) {
  for (i64 tile = 0; tile < p->tiles; tile++) switch (tile_start(p, tile + 1) - tile_start(p, tile)) {
      TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
      TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12)
    }
}

static void float32_panel(const void *p, i64 panel) { multiply_panel(FLOAT32, p, panel); }
static void bfloat16_panel(const void *p, i64 panel) { multiply_panel(BFLOAT16, p, panel); }
static void float16_panel(const void *p, i64 panel) { multiply_panel(FLOAT16, p, panel); }
static void int8_panel(const void *p, i64 panel) { if (!WITH_AMX) multiply_panel(INT8, p, panel); }
static void int4_panel(const void *p, i64 panel) { multiply_panel(INT4, p, panel); }
static void fp4_panel(const void *p, i64 panel) { multiply_panel(FP4, p, panel); }
static void grouped_int8_panel(const void *p, i64 panel) { multiply_panel(GROUPED_INT8, p, panel); }
static void fp8_panel(const void *p, i64 panel) { multiply_panel(FP8, p, panel); }

void linear(const Linear *a) {
  static const Task by_storage[] = {float32_panel, bfloat16_panel, float16_panel,      int8_panel,
                                    int4_panel,    fp4_panel,      grouped_int8_panel, fp8_panel};
  const Weight *weight = &a->weight;
  if (in_stretches(weight)) return linear_in_sweeps(a);
#if WITH_AMX
  if (weight->storage == INT8) return int8_linear_with_amx(a);
#endif
  Product product = {*a, divide_up(a->rows, TILE_ROWS), (float *)a->x};
  if (a->rows > 1 || weight->order || weight->storage == INT8) {
    product.interleaved = scratch(FOR_OPERATION, a->rows * (weight->width + 1) * sizeof(float));
    product.row_scales = product.interleaved + a->rows * weight->width;
    parallel(weight->storage == INT8 ? quantise : interleave, &product, product.tiles, a->rows * weight->inputs * 4);
  }
  const i64 work = a->rows * weight->inputs * weight->outputs;
  const Task pair = weight->storage == BFLOAT16 ? bfloat16_pair : weight->storage == FLOAT16 ? float16_pair : NULL;
  if (LANES < 16 && pair && a->rows == 1) parallel(pair, &product, divide_up(weight->outputs, 2 * PANEL), work);
  else parallel(by_storage[weight->storage], &product, divide_up(weight->outputs, PANEL), work);
}
EXPORT_KERNEL(linear, Linear);

typedef struct {
  Weight weight;  // the experts' rows one after another, each padded to whole panels
  const float *x;
  const int32_t *chosen;  // [pairs]
  float *out;             // [pairs, outputs]
  i64 pairs, outputs, pairs_a_row, experts;
} ExpertLinear;

// Multiplies each (row, choice) pair by its expert. An expert's rows are gathered, so that its weights are read once.
void expert_linear(const ExpertLinear *a) {
  const i64 inputs = a->weight.inputs, stride = a->weight.outputs / a->experts;
  float *x = scratch(FOR_EXPERT, a->pairs * (inputs + a->outputs) * sizeof(float)), *out = x + a->pairs * inputs;
  for (i64 expert = 0; expert < a->experts; expert++) {
    Linear one = {a->weight, x, out, 0};
    for (i64 pair = 0; pair < a->pairs; pair++)
      if (a->chosen[pair] == expert)
        memcpy(x + one.rows++ * inputs, a->x + pair / a->pairs_a_row * inputs, inputs * sizeof(float));
    if (!one.rows) continue;
    Weight *weight = &one.weight;
    i64 first = expert * stride, groups = is_grouped(weight->storage) ? weight->width / weight->group_size : 1;
    weight->outputs = a->outputs;
    weight->panels += first / PANEL * panel_bytes(weight->storage, weight->width);
    if (weight->scales) weight->scales += first * groups / (weight->storage == FP4 ? sizeof(float) : 1);
    if (weight->bias) weight->bias += first;
    if (weight->headers) weight->headers += first / PANEL;
    if (weight->offsets) weight->offsets += first * groups;
    linear(&one);
    for (i64 pair = 0, row = 0; pair < a->pairs; pair++)
      if (a->chosen[pair] == expert)
        memcpy(a->out + pair * a->outputs, out + row++ * a->outputs, a->outputs * sizeof(float));
  }
}
EXPORT_KERNEL(expert_linear, ExpertLinear);
