// Operations that treat each row by itself: norms, the gated activation, scaling and copying.
#include "pool.h"

typedef struct {
  float *residual;      // [rows, width]
  const float *update;  // [rows, width] or null
  const float *weight;  // [width] or null
  float *out;
  i64 rows, width;
  double epsilon;
} Norm;

static void norm_row(const void *context, i64 row) {
  const Norm *a = context;
  const i64 width = a->width;
  float *residual = a->residual + row * width;
  floats squares[GROUP_VECTORS] = {0};
  for (i64 first = 0; first < width; first += GROUP)
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
      i64 i = first + v * LANES;
      floats x = load_some(residual + i, width - i, 0);
      if (a->update) {
        x += load_some(a->update + row * width + i, width - i, 0);
        store_some(residual + i, x, width - i);
      }
      squares[v] = fused(x, x, squares[v]);
    }
  if (!a->weight) return;
  float scale = 1 / sqrtf(group_sum(squares) / width + (float)a->epsilon);
  for (i64 i = 0; i < width; i += LANES) {
    floats x = load_some(residual + i, width - i, 0) * scale;
    store_some(a->out + row * width + i, x * load_some(a->weight + i, width - i, 0), width - i);
  }
}

void add_and_norm(const Norm *a) { parallel(norm_row, a, a->rows, a->rows * a->width * 2); }
EXPORT_KERNEL(add_and_norm, Norm);

typedef struct {
  float *qkv;            // [rows, width]
  const float *weights;  // [heads, head_size]
  i64 rows, width, heads, head_size;
  double epsilon;
} HeadNorm;

static void norm_row_heads(const void *context, i64 row) {
  const HeadNorm *a = context;
  for (i64 head = 0; head < a->heads; head++) {
    float *values = a->qkv + row * a->width + head * a->head_size;
    norm_row(&(Norm){values, NULL, a->weights + head * a->head_size, values, 1, a->head_size, a->epsilon}, 0);
  }
}

void norm_heads(const HeadNorm *a) { parallel(norm_row_heads, a, a->rows, a->rows * a->width * 2); }
EXPORT_KERNEL(norm_heads, HeadNorm);

typedef struct {
  const float *source;  // [rows, width]
  float *out;           // [rows, stride]
  i64 rows, width, stride;
} Copy;

void copy_rows(const Copy *a) {
  for (i64 row = 0; row < a->rows; row++)
    memcpy(a->out + row * a->stride, a->source + row * a->width, a->width * sizeof(float));
}
EXPORT_KERNEL(copy_rows, Copy);

typedef struct {
  const float *gate, *up;  // [rows, their strides]
  float *out;              // [rows, width]
  i64 rows, width, gate_stride, up_stride, bare;
  double slope, cubic, shift, limit;  // see activation.py
} Gate;

static void gate_row(const void *context, i64 row) {
  const Gate *a = context;
  const i64 width = a->width;
  const float slope = a->slope, cubic = a->cubic, shift = a->shift, limit = a->limit;
  for (i64 i = 0; i < width; i += LANES) {
    floats gate = load_some(a->gate + row * a->gate_stride + i, width - i, 0);
    floats up = load_some(a->up + row * a->up_stride + i, width - i, 0);
    if (limit < INFINITY) gate = -maximum(splat(-limit), -gate), up = maximum(splat(-limit), -maximum(splat(-limit), -up));
    const floats inner = cubic ? gate * (slope + cubic * gate * gate) : gate * slope;
    const floats opened = (a->bare ? splat(1) : gate) / (1 + exponential(-inner));
    store_some(a->out + row * width + i, opened * (shift ? up + shift : up), width - i);
  }
}

void activate(const Gate *a) { parallel(gate_row, a, a->rows, a->rows * a->width * 4); }
EXPORT_KERNEL(activate, Gate);

typedef struct {
  float *x;  // [rows, width]
  i64 rows, width;
  double factor, cap;
} Rescale;

static void rescale_row(const void *context, i64 row) {
  const Rescale *a = context;
  float *values = a->x + row * a->width;
  for (i64 i = 0; i < a->width; i += LANES) {
    const floats x = load_some(values + i, a->width - i, 0) * (float)a->factor;
    store_some(values + i, a->cap ? capped(x, a->cap) : x, a->width - i);
  }
}

void rescale(const Rescale *a) { parallel(rescale_row, a, a->rows, a->rows * a->width * (a->cap ? 4 : 1)); }
EXPORT_KERNEL(rescale, Rescale);
