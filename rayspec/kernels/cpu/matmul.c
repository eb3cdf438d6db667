// out = x @ weight^T, on weights packed in panels.
//
// A panel holds PANEL output columns, input index outermost, so one pass over it is one sequential
// read. Each output is a single chain of fused multiply-adds in input order, whatever tile computes it.
#include "pool.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 12 : 6)  // two accumulators a row must stay in registers
#define LINE 64
#define STREAM_AHEAD 3072  // bytes

i64 panel_width(void) { return PANEL; }

// bf16 keeps columns c and c + LANES in one 32-bit word, so that widening is a shift and a mask.
INLINE i64 place_in_panel(int storage, i64 column) {
  return storage == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

typedef struct {
  const char *weight;  // [outputs, inputs]
  char *panels;        // [ceil(outputs / PANEL), inputs, PANEL], zeroed
  i64 storage, outputs, inputs;
} Pack;

INLINE void pack_elements(const Pack *a, i64 panel, i64 size) {
  i64 columns = smaller(PANEL, a->outputs - panel * PANEL);
  for (i64 first = 0; first < a->inputs; first += 128)  // a stretch that stays in the first-level cache
    for (i64 column = 0; column < columns; column++) {
      const char *from = a->weight + (panel * PANEL + column) * a->inputs * size;
      char *to = a->panels + (panel * a->inputs * PANEL + place_in_panel(a->storage, column)) * size;
      for (i64 k = first, end = smaller(first + 128, a->inputs); k < end; k++)
        memcpy(to + k * PANEL * size, from + k * size, size);
    }
}

static void pack_panel(const void *context, i64 panel) {
  const Pack *a = context;
  if (a->storage == FLOAT32) pack_elements(a, panel, 4);
  else if (a->storage == INT8) pack_elements(a, panel, 1);
  else pack_elements(a, panel, 2);
}

void pack(const Pack *a) { parallel(pack_panel, a, divide_up(a->outputs, PANEL), a->outputs * a->inputs); }

INLINE void widen(int storage, const char *from, floats *low, floats *high) {
  if (storage == BFLOAT16) {
    words pairs = (words)load(from);
    *low = (floats)(pairs << 16), *high = (floats)(pairs & 0xffff0000);
  } else if (storage == FLOAT16) {
    *low = load_halves(from), *high = load_halves(from + 2 * LANES);
  } else if (storage == INT8) {
    *low = to_floats(load_bytes(from)), *high = to_floats(load_bytes(from + LANES));
  } else if (storage == INT4) {
    ints pairs = load_bytes(from);
    *low = to_floats(pairs & 15), *high = to_floats(pairs >> 4 & 15);
  } else {
    *low = load(from), *high = load(from + 4 * LANES);
  }
}

typedef struct {
  const char *panels;
  const float *scales, *bias;  // [outputs] or null; for INT4 the scales are like the offsets
  const float *offsets;        // [panels, groups, PANEL]: a 4-bit weight is value * scale + offset, exactly
  const int32_t *order;        // the input of each stored column, -1 for padding; or null
  i64 storage, outputs, inputs, width, group_size;
} Weight;

INLINE i64 step_bytes(int storage) { return storage == INT4 ? LANES : PANEL * element_size(storage); }

typedef struct {
  Weight weight;
  const float *x;  // [rows, inputs]
  float *out;      // [rows, outputs]
  i64 rows;
} Linear;

typedef struct {
  Linear linear;
  i64 tiles;
  float *interleaved;  // for each tile, [width, its rows]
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

INLINE void multiply_tile(const int storage, const int rows, const Product *p, i64 panel, i64 tile) {
  const Weight *weight = &p->linear.weight;
  const i64 step = step_bytes(storage), inputs = weight->width, first = tile_start(p, tile);
  const char *w = weight->panels + panel * inputs * step;
  const float *x = p->interleaved + first * inputs;
  // A lone tile fetches just ahead of itself. Several tiles reread this panel from the cache, and each
  // fetches its part of the next one, which keeps memory busy while they compute.
  const i64 fetch_step = divide_up(step, p->tiles);
  const char *fetch = p->tiles == 1 ? w + STREAM_AHEAD : w + inputs * step + tile * inputs * step / p->tiles;

  floats sums[TILE_ROWS][2];
  UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
  const i64 group_size = storage == INT4 ? weight->group_size : inputs, groups = inputs / group_size;
  for (i64 group = panel * groups; group < (panel + 1) * groups; group++)
    for (i64 k = 0; k < group_size; k++, w += step, x += rows, fetch += fetch_step) {
      __builtin_prefetch(fetch, 0, 2);
      if (step > LINE) __builtin_prefetch(fetch + LINE, 0, 2);
      floats low, high;
      widen(storage, w, &low, &high);
      if (storage == INT4) {
        const float *scales = weight->scales + group * PANEL, *offsets = weight->offsets + group * PANEL;
        low = fused(low, load(scales), load(offsets)), high = fused(high, load(scales + LANES), load(offsets + LANES));
      }
      UNROLL for (int row = 0; row < rows; row++) {
        floats value = splat(x[row]);
        sums[row][0] = fused(value, low, sums[row][0]);
        sums[row][1] = fused(value, high, sums[row][1]);
      }
    }

  float results[TILE_ROWS][PANEL];
  UNROLL for (int row = 0; row < rows; row++) store(results[row], sums[row][0]), store(results[row] + LANES, sums[row][1]);
  for (i64 lane = 0; lane < PANEL; lane += LANES) {
    i64 column = panel * PANEL + lane, left = weight->outputs - column;
    floats scale = storage == INT8 ? load_some(weight->scales + column, left, 1) : splat(1);
    floats bias = weight->bias ? load_some(weight->bias + column, left, 0) : splat(0);
    _Pragma("GCC unroll 1") for (int row = 0; row < rows; row++)
      store_some(p->linear.out + (first + row) * weight->outputs + column, load(results[row] + lane) * scale + bias, left);
  }
}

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
static void int8_panel(const void *p, i64 panel) { multiply_panel(INT8, p, panel); }
static void int4_panel(const void *p, i64 panel) { multiply_panel(INT4, p, panel); }

void linear(const Linear *a) {
  static const Task by_storage[] = {float32_panel, bfloat16_panel, float16_panel, int8_panel, int4_panel};
  const Weight *weight = &a->weight;
  Product product = {*a, divide_up(a->rows, TILE_ROWS), (float *)a->x};
  if (a->rows > 1 || weight->order) {
    product.interleaved = scratch(FOR_OPERATION, a->rows * weight->width * sizeof(float));
    parallel(interleave, &product, product.tiles, a->rows * weight->inputs * 4);
  }
  parallel(by_storage[weight->storage], &product, divide_up(weight->outputs, PANEL),
           a->rows * weight->inputs * weight->outputs);
}

typedef struct {
  Weight weight;  // the experts' rows one after another, each padded to whole panels
  const float *x;
  const int32_t *chosen;  // [pairs]
  float *out;             // [pairs, outputs]
  i64 pairs, outputs, pairs_a_row, experts;
} ExpertLinear;

// Each expert's rows are gathered, so that its weights are read once.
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
    i64 first = expert * stride, groups = weight->storage == INT4 ? weight->width / weight->group_size : 1;
    weight->outputs = a->outputs;
    weight->panels += first / PANEL * weight->width * step_bytes(weight->storage);
    if (weight->scales) weight->scales += first * groups;
    if (weight->offsets) weight->offsets += first * groups;
    linear(&one);
    for (i64 pair = 0, row = 0; pair < a->pairs; pair++)
      if (a->chosen[pair] == expert)
        memcpy(a->out + pair * a->outputs, out + row++ * a->outputs, a->outputs * sizeof(float));
  }
}

// Reads embeddings out of the packed panels, so that a tied output head is held once.
typedef struct {
  Weight weight;
  const int32_t *tokens;
  float *out;  // [rows, inputs]
  i64 rows, first_token;
} Embed;

static void embed_row(const void *context, i64 row) {
  const Embed *a = context;
  const Weight *weight = &a->weight;
  i64 token = a->tokens[row] - a->first_token, step = PANEL * element_size(weight->storage);
  float *out = a->out + row * weight->inputs;
  if (token < 0 || token >= weight->outputs) {
    memset(out, 0, weight->inputs * sizeof(float));
    return;
  }
  const char *w = weight->panels + token / PANEL * weight->inputs * step;
  float scale = weight->scales ? weight->scales[token] : 1;
  for (i64 k = 0; k < weight->inputs; k++) {
    floats halves[2];
    widen(weight->storage, w + k * step, &halves[0], &halves[1]);
    out[k] = halves[token % PANEL / LANES][token % LANES] * scale;
  }
}

void embed(const Embed *a) { parallel(embed_row, a, a->rows, a->rows * a->weight.inputs * PANEL); }
