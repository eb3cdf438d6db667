// Causal attention over the paged KV cache. This file cuts a pass into spans, each of which is one item of work.
#include "attention.h"

#define SPAN_QUERIES 48

typedef struct {
  AttentionArgs args;
  const i64 *span_starts;  // [num_spans + 1]. The first row of each span, and then the number of rows.
  i64 num_spans;
} Spans;

static void attend_span(const void *context, i64 item) {
  const Spans *spans = context;
  const PagedBatch *batch = &spans->args.batch;
  const i64 *span_start = spans->span_starts + item % spans->num_spans;
  const i64 queries_per_row = batch->num_heads / batch->cache.num_kv_heads;

  const Span span = {
      .args = &spans->args,
      .kv_head = item / spans->num_spans,
      .first_row = span_start[0],
      .queries_per_row = queries_per_row,
      .num_queries = (span_start[1] - span_start[0]) * queries_per_row,
  };
  if (is_quantized(&batch->cache)) attend_to_integers(&span);
  else attend_to_floats(&span);
}

void attention(const AttentionArgs *args) {
  const PagedBatch *batch = &args->batch;
  const i64 max_span_rows = ceil_div(SPAN_QUERIES * batch->cache.num_kv_heads, batch->num_heads);
  i64 *span_starts = scratch(SCRATCH_KERNEL, (batch->num_rows + 1) * sizeof(i64));
  i64 num_spans = 0;
  i64 total_context = 0;

  for (i64 row = 0; row < batch->num_rows; row++) {
    const int starts_sequence = row == 0 || batch->table_starts[row] != batch->table_starts[row - 1];
    if (starts_sequence || row - span_starts[num_spans - 1] == max_span_rows) {
      span_starts[num_spans] = row;
      num_spans++;
    }
    total_context += batch->positions[row] + 1;
  }
  span_starts[num_spans] = batch->num_rows;

  const Spans spans = {.args = *args, .span_starts = span_starts, .num_spans = num_spans};
  const i64 work = 4 * total_context * batch->num_heads * batch->cache.head_size;
  parallel_for(attend_span, &spans, num_spans * batch->cache.num_kv_heads, work);
}
EXPORT_KERNEL(attention, AttentionArgs);
