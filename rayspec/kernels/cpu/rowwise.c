// The operations that treat each row by itself: norms, copying, the gated activation and scaling.
#include "pool.h"

// ---- RMS norms ----

typedef struct {
  float *residual;      // [num_rows, width]
  const float *update;  // [num_rows, width], or null for no addition.
  const float *weight;  // [width], or null for no norm.
  float *out;           // [num_rows, width]
  i64 num_rows;
  i64 width;
  double epsilon;
} AddAndNormArgs;

static void add_and_norm_row(const void *context, i64 row) {
  const AddAndNormArgs *args = context;
  const i64 width = args->width;
  float *residual = args->residual + row * width;

  vec_f32 squares[REDUCTION_VECTORS] = {0};
  for (i64 first = 0; first < width; first += REDUCTION_LANES) {
    UNROLL for (int v = 0; v < REDUCTION_VECTORS; v++) {
      const i64 i = first + v * LANES;
      vec_f32 x = load_partial(residual + i, width - i, 0);
      if (args->update) {
        x += load_partial(args->update + row * width + i, width - i, 0);
        store_partial(residual + i, x, width - i);
      }
      squares[v] = fmadd(x, x, squares[v]);
    }
  }
  if (!args->weight) return;

  const float mean_square = reduce_sum(squares) / width;
  const float scale = 1 / sqrtf(mean_square + (float)args->epsilon);
  for (i64 i = 0; i < width; i += LANES) {
    const vec_f32 normalised = load_partial(residual + i, width - i, 0) * scale;
    const vec_f32 weight = load_partial(args->weight + i, width - i, 0);
    store_partial(args->out + row * width + i, normalised * weight, width - i);
  }
}

void add_and_norm(const AddAndNormArgs *args) {
  parallel_for(add_and_norm_row, args, args->num_rows, args->num_rows * args->width * 2);
}
EXPORT_KERNEL(add_and_norm, AddAndNormArgs);

typedef struct {
  float *qkv;            // [num_rows, width]. The first `num_heads` heads of each row are normalised in place.
  const float *weights;  // [num_heads, head_size]
  i64 num_rows;
  i64 width;
  i64 num_heads;
  i64 head_size;
  double epsilon;
} NormHeadsArgs;

static void norm_heads_of_row(const void *context, i64 row) {
  const NormHeadsArgs *args = context;
  for (i64 head = 0; head < args->num_heads; head++) {
    float *values = args->qkv + row * args->width + head * args->head_size;
    const AddAndNormArgs norm = {
        .residual = values,
        .weight = args->weights + head * args->head_size,
        .out = values,
        .num_rows = 1,
        .width = args->head_size,
        .epsilon = args->epsilon,
    };
    add_and_norm_row(&norm, 0);
  }
}

void norm_heads(const NormHeadsArgs *args) {
  parallel_for(norm_heads_of_row, args, args->num_rows, args->num_rows * args->width * 2);
}
EXPORT_KERNEL(norm_heads, NormHeadsArgs);

// ---- Copying ----

typedef struct {
  const float *source;  // [num_rows, width]
  float *out;           // [num_rows, out_stride]
  i64 num_rows;
  i64 width;
  i64 out_stride;
} CopyRowsArgs;

void copy_rows(const CopyRowsArgs *args) {
  for (i64 row = 0; row < args->num_rows; row++) {
    memcpy(args->out + row * args->out_stride, args->source + row * args->width, args->width * sizeof(float));
  }
}
EXPORT_KERNEL(copy_rows, CopyRowsArgs);

// ---- The gated activation ----

// See activation.py for the last five fields.
typedef struct {
  const float *gate;  // [num_rows, gate_stride]
  const float *up;    // [num_rows, up_stride]
  float *out;         // [num_rows, width]
  i64 num_rows;
  i64 width;
  i64 gate_stride;
  i64 up_stride;
  i64 is_bare;
  double slope;
  double cubic;
  double shift;
  double limit;
} ActivateArgs;

// Both clamps keep a NaN, because `maximum` then returns its second argument.
INLINE vec_f32 at_least(vec_f32 x, float lowest) { return maximum(splat(lowest), x); }
INLINE vec_f32 at_most(vec_f32 x, float highest) { return -at_least(-x, -highest); }

static void activate_row(const void *context, i64 row) {
  const ActivateArgs *args = context;
  const i64 width = args->width;
  const float slope = args->slope;
  const float cubic = args->cubic;
  const float shift = args->shift;
  const float limit = args->limit;

  for (i64 i = 0; i < width; i += LANES) {
    vec_f32 gate = load_partial(args->gate + row * args->gate_stride + i, width - i, 0);
    vec_f32 up = load_partial(args->up + row * args->up_stride + i, width - i, 0);
    if (limit < INFINITY) {
      gate = at_most(gate, limit);
      up = at_least(at_most(up, limit), -limit);
    }
    if (shift) up += shift;

    vec_f32 sigmoid_input;
    if (cubic) sigmoid_input = gate * (slope + cubic * gate * gate);
    else sigmoid_input = gate * slope;

    const vec_f32 numerator = args->is_bare ? splat(1) : gate;
    const vec_f32 activated = numerator / (1 + exponential(-sigmoid_input));
    store_partial(args->out + row * width + i, activated * up, width - i);
  }
}

void activate(const ActivateArgs *args) {
  parallel_for(activate_row, args, args->num_rows, args->num_rows * args->width * 4);
}
EXPORT_KERNEL(activate, ActivateArgs);

// ---- Scaling ----

typedef struct {
  float *x;  // [num_rows, width]
  i64 num_rows;
  i64 width;
  double factor;
  double cap;  // Zero stands for no soft cap.
} RescaleArgs;

static void rescale_row(const void *context, i64 row) {
  const RescaleArgs *args = context;
  float *values = args->x + row * args->width;
  for (i64 i = 0; i < args->width; i += LANES) {
    vec_f32 x = load_partial(values + i, args->width - i, 0) * (float)args->factor;
    if (args->cap) x = soft_cap(x, args->cap);
    store_partial(values + i, x, args->width - i);
  }
}

void rescale(const RescaleArgs *args) {
  const i64 work_per_element = args->cap ? 4 : 1;
  parallel_for(rescale_row, args, args->num_rows, args->num_rows * args->width * work_per_element);
}
EXPORT_KERNEL(rescale, RescaleArgs);
