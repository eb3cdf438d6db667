// The gated delta rule, a position at a time. See `Kernels.delta_rule` and `RecurrentState` in interface.py.
//
// It vectorises across a head's values, and sums over its keys in order. Replayed rows and new ones take the same code.
#include "pool.h"

#define TAPS 4     // CONVOLUTION_WIDTH
#define VECTORS 4  // of values, whose part of a matrix stays in the L1 cache

typedef struct {
  const float *qkv;    // [rows, stride]
  const float *gates;  // [rows, 2 * heads]
  const float *taps, *rates, *biases;
  float *matrices, *inputs, *recent;
  int32_t *settled;
  const int32_t *positions, *offsets, *table_starts, *tables;
  float *out;  // [rows, heads, value_size]
  i64 rows, stride, recent_rows, key_heads, heads, key_size, value_size;
} Delta;

typedef struct {
  Delta delta;
  i64 channels, width;
  float *rows;  // [rows, width], as in `recent`
  i64 *firsts;  // each sequence's first row
} Pass;

typedef struct {
  int32_t page, settled, end;
} Table;

INLINE Table table_of(const Delta *a, i64 row) { return *(const Table *)(a->tables + a->table_starts[row]); }
INLINE i64 recent_row(const Delta *a, i64 page, i64 position) { return page * a->recent_rows + position % a->recent_rows; }

static void normalise(float *x, i64 size) {
  floats squares[GROUP_VECTORS] = {0};
  for (i64 first = 0; first < size; first += GROUP)
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
      const floats some = load_some(x + first + v * LANES, size - first - v * LANES, 0);
      squares[v] = fused(some, some, squares[v]);
    }
  const float scale = 1 / sqrtf(group_sum(squares) + 1e-6f);
  for (i64 i = 0; i < size; i += LANES) store_some(x + i, load_some(x + i, size - i, 0) * scale, size - i);
}

static void prepare_row(const void *context, i64 row) {
  const Pass *p = context;
  const Delta *a = &p->delta;
  const i64 channels = p->channels, position = a->positions[row];
  const float *sources[TAPS];
  float *to = p->rows + row * p->width;
  for (int back = 0; back < TAPS; back++)
    sources[back] = back > position           ? NULL
                    : back <= a->offsets[row] ? a->qkv + (row - back) * a->stride
                                              : a->inputs + recent_row(a, table_of(a, row).page, position - back) * channels;
  for (i64 i = 0; i < channels; i += LANES) {
    floats sum = splat(0);
    for (int back = 0; back < TAPS && sources[back]; back++) {
      const floats tap = load_some(a->taps + (TAPS - 1 - back) * channels + i, channels - i, 0);
      sum = fused(load_some(sources[back] + i, channels - i, 0), tap, sum);
    }
    store_some(to + i, sum * sigmoid(sum), channels - i);
  }
  for (i64 head = 0; head < 2 * a->key_heads; head++) normalise(to + head * a->key_size, a->key_size);
  for (i64 head = 0; head < a->heads; head++) {
    const float *gates = a->gates + 2 * row * a->heads + head;
    const double x = (double)gates[a->heads] + a->biases[head];  // libraries differ only in a double's last bits
    to[channels + head] = sigmoid(splat(gates[0]))[0];
    to[channels + a->heads + head] = exponential(splat(a->rates[head] * (x > 30 ? x : log1p(exp(x)))))[0];
  }
}

// Takes some columns of a head's matrix one position on, and gives the query's product with them.
INLINE void step(floats (*matrix)[VECTORS], i64 size, const float *query, const float *key, float decay, float rate,
                 floats x[VECTORS]) {
  floats recalled[VECTORS] = {0};
  for (i64 i = 0; i < size; i++)
    UNROLL for (int v = 0; v < VECTORS; v++) recalled[v] = fused(matrix[i][v], splat(key[i]), recalled[v]);
  floats change[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) change[v] = (x[v] - recalled[v] * decay) * rate, x[v] = splat(0);
  for (i64 i = 0; i < size; i++)
    UNROLL for (int v = 0; v < VECTORS; v++) {
      matrix[i][v] = fused(splat(key[i]), change[v], matrix[i][v] * decay);
      x[v] = fused(matrix[i][v], splat(query[i]), x[v]);
    }
}

static void run_head(const void *context, i64 item) {
  const Pass *p = context;
  const Delta *a = &p->delta;
  const i64 first = p->firsts[item / a->heads], head = item % a->heads, start = a->positions[first];
  const i64 size = a->key_size, width = a->value_size, keys = a->key_heads * size;
  const i64 query = head / (a->heads / a->key_heads) * size;
  const Table table = table_of(a, first);
  const i64 base = start ? a->settled[table.page] : 0;
  const float scale = 1 / sqrtf(size);
  float *stored = a->matrices + (table.page * a->heads + head) * size * width;
  floats(*matrix)[VECTORS] = scratch(FOR_ITEM, size * sizeof *matrix), x[VECTORS];
  if (!start) memset(stored, 0, size * width * sizeof(float));
  for (i64 column = 0; column < width; column += VECTORS * LANES) {
#define EACH_VECTOR UNROLL for (i64 v = 0, at = column; v < VECTORS; v++, at += LANES)
    for (i64 i = 0; i < size; i++) EACH_VECTOR matrix[i][v] = load_some(stored + i * width + at, width - at, 0);
    for (i64 position = base; position < table.end; position++) {
      const i64 row = first + position - start;
      const float *own = position < start ? a->recent + recent_row(a, table.page, position) * p->width : p->rows + row * p->width;
      EACH_VECTOR x[v] = load_some(own + 2 * keys + head * width + at, width - at, 0);
      step(matrix, size, own + query, own + keys + query, own[p->channels + a->heads + head], own[p->channels + head], x);
      if (position >= start) EACH_VECTOR store_some(a->out + (row * a->heads + head) * width + at, x[v] * scale, width - at);
      if (position + 1 == table.settled)
        for (i64 i = 0; i < size; i++) EACH_VECTOR store_some(stored + i * width + at, matrix[i][v], width - at);
    }
  }
}

static void keep_row(const void *context, i64 row) {
  const Pass *p = context;
  const Delta *a = &p->delta;
  const Table table = table_of(a, row);
  const i64 place = recent_row(a, table.page, a->positions[row]);
  if (!a->offsets[row]) a->settled[table.page] = table.settled;
  if (a->positions[row] + TAPS <= table.settled) return;
  memcpy(a->inputs + place * p->channels, a->qkv + row * a->stride, p->channels * sizeof(float));
  memcpy(a->recent + place * p->width, p->rows + row * p->width, p->width * sizeof(float));
}

void delta_rule(const Delta *a) {
  Pass p = {*a, 2 * a->key_heads * a->key_size + a->heads * a->value_size};
  p.width = p.channels + 2 * a->heads;
  p.firsts = scratch(FOR_OPERATION, a->rows * (sizeof(i64) + p.width * sizeof(float)));
  p.rows = (float *)(p.firsts + a->rows);
  i64 sequences = 0;
  for (i64 row = 0; row < a->rows; row++)
    if (!a->offsets[row]) p.firsts[sequences++] = row;
  parallel(prepare_row, &p, a->rows, a->rows * p.channels * 16);
  parallel(run_head, &p, sequences * a->heads, a->rows * a->heads * a->key_size * a->value_size * 4);
  parallel(keep_row, &p, a->rows, a->rows * p.channels);
}
EXPORT_KERNEL(delta_rule, Delta);
