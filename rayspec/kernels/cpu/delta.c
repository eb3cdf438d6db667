// The gated delta rule, one position at a time. See `Kernels.delta_rule` and `RecurrentState` in interface.py.
//
// A pass has three phases. It prepares each row, runs each head's recurrence, and then saves the rows that a later pass
// may replay. A prepared row is laid out as [queries, keys, values, each head's step size, each head's decay].
//
// The recurrence vectorises across a head's values, and sums over its keys in order. Replayed rows and new rows go
// through the same code, so they get the same bits.
#include "pool.h"

#define CONVOLUTION_WIDTH 4  // As in rayspec.protocol.

// The recurrence takes this many vectors of a matrix's columns at a time. That strip stays in the L1 cache.
#define STRIP_VECTORS 4

typedef struct {
  const float *qkv;           // [num_rows, qkv_stride]
  const float *gates;         // [num_rows, 2 * num_heads]
  const float *conv_weights;  // [CONVOLUTION_WIDTH, channels]
  const float *decay_rates;   // [num_heads]
  const float *decay_biases;  // [num_heads]
  float *matrices;            // [state slots, num_heads, key_size, value_size]
  float *recent_inputs;       // [state slots, num_recent, channels]
  float *recent_rows;         // [state slots, num_recent, row_width]
  int32_t *num_settled;       // [state slots]
  const int32_t *positions;
  const int32_t *offsets;
  const int32_t *table_starts;
  const int32_t *tables;
  float *out;  // [num_rows, num_heads, value_size]
  i64 num_rows;
  i64 qkv_stride;
  i64 num_recent;
  i64 num_key_heads;
  i64 num_heads;
  i64 key_size;
  i64 value_size;
} DeltaRuleArgs;

typedef struct {
  DeltaRuleArgs args;
  i64 channels;          // The queries, keys and values of one row.
  i64 row_width;         // The channels, and two more numbers for each head.
  float *prepared_rows;  // [num_rows, row_width]
  i64 *first_rows;       // The first row of each sequence.
} Pass;

// These are the three entries of a sequence's table.
typedef struct {
  int32_t state_slot;
  int32_t settle_at;  // The pass saves the state that follows this many positions.
  int32_t end;        // The position after the sequence's last row.
} SequenceTable;

INLINE SequenceTable table_of_row(const DeltaRuleArgs *args, i64 row) {
  return *(const SequenceTable *)(args->tables + args->table_starts[row]);
}

// Returns where a position is kept, among the rows of `recent_inputs` or of `recent_rows`.
INLINE i64 recent_index(const DeltaRuleArgs *args, i64 state_slot, i64 position) {
  return state_slot * args->num_recent + position % args->num_recent;
}

// ---- Preparing a row ----

static void l2_normalise(float *x, i64 size) {
  vec_f32 squares[REDUCTION_VECTORS] = {0};
  for (i64 first = 0; first < size; first += REDUCTION_LANES) {
    UNROLL for (int v = 0; v < REDUCTION_VECTORS; v++) {
      const vec_f32 part = load_partial(x + first + v * LANES, size - first - v * LANES, 0);
      squares[v] = fmadd(part, part, squares[v]);
    }
  }

  const float scale = 1 / sqrtf(reduce_sum(squares) + 1e-6f);
  for (i64 i = 0; i < size; i += LANES) store_partial(x + i, load_partial(x + i, size - i, 0) * scale, size - i);
}

// Returns the convolution's input from `distance` positions before a row, or null if the sequence starts later.
INLINE const float *earlier_input(const Pass *pass, i64 row, int distance) {
  const DeltaRuleArgs *args = &pass->args;
  const i64 position = args->positions[row] - distance;
  if (position < 0) return NULL;

  const int is_in_this_pass = distance <= args->offsets[row];
  if (is_in_this_pass) return args->qkv + (row - distance) * args->qkv_stride;
  return args->recent_inputs + recent_index(args, table_of_row(args, row).state_slot, position) * pass->channels;
}

// Writes the SiLU of a row's causal convolution.
INLINE void convolve_row(const Pass *pass, i64 row, float *prepared) {
  const i64 channels = pass->channels;
  const float *inputs[CONVOLUTION_WIDTH];
  for (int distance = 0; distance < CONVOLUTION_WIDTH; distance++) inputs[distance] = earlier_input(pass, row, distance);

  for (i64 i = 0; i < channels; i += LANES) {
    const i64 remaining = channels - i;
    vec_f32 sum = splat(0);
    for (int distance = 0; distance < CONVOLUTION_WIDTH && inputs[distance]; distance++) {
      const float *weights = pass->args.conv_weights + (CONVOLUTION_WIDTH - 1 - distance) * channels;
      const vec_f32 weight = load_partial(weights + i, remaining, 0);
      sum = fmadd(load_partial(inputs[distance] + i, remaining, 0), weight, sum);
    }
    store_partial(prepared + i, sum * sigmoid(sum), remaining);
  }
}

// This works in double precision, because C libraries differ only in a double's last bits.
INLINE double softplus(double x) { return x > 30 ? x : log1p(exp(x)); }

static void prepare_row(const void *context, i64 row) {
  const Pass *pass = context;
  const DeltaRuleArgs *args = &pass->args;
  float *prepared = pass->prepared_rows + row * pass->row_width;

  convolve_row(pass, row, prepared);
  for (i64 head = 0; head < 2 * args->num_key_heads; head++) {
    l2_normalise(prepared + head * args->key_size, args->key_size);
  }

  const float *step_inputs = args->gates + 2 * row * args->num_heads;
  const float *decay_inputs = step_inputs + args->num_heads;
  float *step_sizes = prepared + pass->channels;
  float *decays = step_sizes + args->num_heads;
  for (i64 head = 0; head < args->num_heads; head++) {
    step_sizes[head] = sigmoid(splat(step_inputs[head]))[0];
    const double decay_input = (double)decay_inputs[head] + args->decay_biases[head];
    decays[head] = scalar_exponential(args->decay_rates[head] * softplus(decay_input));
  }
}

// ---- The recurrence ----

// Loads the part of a row that a strip covers, of which only `remaining` columns may exist.
INLINE void load_strip_row(vec_f32 vectors[STRIP_VECTORS], const float *source, i64 remaining) {
  UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) vectors[v] = load_partial(source + v * LANES, remaining - v * LANES, 0);
}

INLINE void store_strip_row(float *destination, const vec_f32 vectors[STRIP_VECTORS], i64 remaining) {
  UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) store_partial(destination + v * LANES, vectors[v], remaining - v * LANES);
}

// Takes a strip of a head's matrix one position on, and computes the query's product with it:
//
//   strip = decay * strip + outer(key, step_size * (value - decay * key @ strip))
//   result = query @ strip
INLINE void advance_strip(vec_f32 (*strip)[STRIP_VECTORS], i64 key_size, const float *query, const float *key,
                          const vec_f32 value[STRIP_VECTORS], float decay, float step_size,
                          vec_f32 result[STRIP_VECTORS]) {
  vec_f32 recalled[STRIP_VECTORS] = {0};
  for (i64 i = 0; i < key_size; i++) {
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) recalled[v] = fmadd(strip[i][v], splat(key[i]), recalled[v]);
  }

  vec_f32 delta[STRIP_VECTORS];
  UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
    delta[v] = (value[v] - recalled[v] * decay) * step_size;
    result[v] = splat(0);
  }

  for (i64 i = 0; i < key_size; i++) {
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      strip[i][v] = fmadd(splat(key[i]), delta[v], strip[i][v] * decay);
      result[v] = fmadd(strip[i][v], splat(query[i]), result[v]);
    }
  }
}

// Runs one head of one sequence. It replays the positions since the saved state, and then runs the pass's own rows.
static void run_head(const void *context, i64 item) {
  const Pass *pass = context;
  const DeltaRuleArgs *args = &pass->args;
  const i64 first_row = pass->first_rows[item / args->num_heads];
  const i64 head = item % args->num_heads;
  const i64 key_size = args->key_size;
  const i64 value_size = args->value_size;
  const float scale = 1 / sqrtf(key_size);

  // These are the places of this head's numbers in a prepared row.
  const i64 keys_width = args->num_key_heads * key_size;
  const i64 query_start = head / (args->num_heads / args->num_key_heads) * key_size;
  const i64 key_start = keys_width + query_start;
  const i64 value_start = 2 * keys_width + head * value_size;
  const i64 step_size_index = pass->channels + head;
  const i64 decay_index = step_size_index + args->num_heads;

  const SequenceTable table = table_of_row(args, first_row);
  const i64 start = args->positions[first_row];
  const i64 replay_start = start ? args->num_settled[table.state_slot] : 0;
  float *matrix = args->matrices + (table.state_slot * args->num_heads + head) * key_size * value_size;
  if (start == 0) memset(matrix, 0, key_size * value_size * sizeof(float));

  vec_f32(*strip)[STRIP_VECTORS] = scratch(SCRATCH_ITEM, key_size * sizeof *strip);
  for (i64 column = 0; column < value_size; column += STRIP_VECTORS * LANES) {
    const i64 remaining = value_size - column;
    for (i64 i = 0; i < key_size; i++) load_strip_row(strip[i], matrix + i * value_size + column, remaining);

    for (i64 position = replay_start; position < table.end; position++) {
      const int is_replayed = position < start;
      const i64 row = first_row + position - start;
      const float *prepared;
      if (is_replayed) prepared = args->recent_rows + recent_index(args, table.state_slot, position) * pass->row_width;
      else prepared = pass->prepared_rows + row * pass->row_width;

      vec_f32 value[STRIP_VECTORS];
      vec_f32 result[STRIP_VECTORS];
      load_strip_row(value, prepared + value_start + column, remaining);
      advance_strip(strip, key_size, prepared + query_start, prepared + key_start, value, prepared[decay_index],
                    prepared[step_size_index], result);

      if (!is_replayed) {
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) result[v] *= scale;
        store_strip_row(args->out + (row * args->num_heads + head) * value_size + column, result, remaining);
      }
      if (position + 1 == table.settle_at) {
        for (i64 i = 0; i < key_size; i++) store_strip_row(matrix + i * value_size + column, strip[i], remaining);
      }
    }
  }
}

// ---- Saving rows for a later pass ----

static void save_row(const void *context, i64 row) {
  const Pass *pass = context;
  const DeltaRuleArgs *args = &pass->args;
  const SequenceTable table = table_of_row(args, row);
  if (args->offsets[row] == 0) args->num_settled[table.state_slot] = table.settle_at;

  // A later pass starts at `settle_at` or after it, so not even its convolution reaches back to this row.
  if (args->positions[row] + CONVOLUTION_WIDTH <= table.settle_at) return;

  const i64 index = recent_index(args, table.state_slot, args->positions[row]);
  const float *input = args->qkv + row * args->qkv_stride;
  const float *prepared = pass->prepared_rows + row * pass->row_width;
  memcpy(args->recent_inputs + index * pass->channels, input, pass->channels * sizeof(float));
  memcpy(args->recent_rows + index * pass->row_width, prepared, pass->row_width * sizeof(float));
}

void delta_rule(const DeltaRuleArgs *args) {
  const i64 num_rows = args->num_rows;
  Pass pass = {.args = *args};
  pass.channels = 2 * args->num_key_heads * args->key_size + args->num_heads * args->value_size;
  pass.row_width = pass.channels + 2 * args->num_heads;
  pass.first_rows = scratch(SCRATCH_KERNEL, num_rows * (sizeof(i64) + pass.row_width * sizeof(float)));
  pass.prepared_rows = (float *)(pass.first_rows + num_rows);

  i64 num_sequences = 0;
  for (i64 row = 0; row < num_rows; row++) {
    if (args->offsets[row] != 0) continue;
    pass.first_rows[num_sequences] = row;
    num_sequences++;
  }

  const i64 recurrence_work = num_rows * args->num_heads * args->key_size * args->value_size * 4;
  parallel_for(prepare_row, &pass, num_rows, num_rows * pass.channels * 16);
  parallel_for(run_head, &pass, num_sequences * args->num_heads, recurrence_work);
  parallel_for(save_row, &pass, num_rows, num_rows * pass.channels);
}
EXPORT_KERNEL(delta_rule, DeltaRuleArgs);
