// What the two attention kernels share. One reads a cache of floats, and the other a cache of integers.
#pragma once
#include "paged.h"

#define MAX_TILE_QUERIES (LANES == 16 ? 12 : 6)  // A tile's queries keep their sums in registers together.

// See `AttentionParameters` in interface.py for the last five fields.
typedef struct {
  PagedBatch batch;
  float *out;          // [num_rows, num_heads, head_size]
  const float *sinks;  // [num_heads], or null.
  i64 window;
  i64 lowest_position;
  double scale;
  double cap;
} AttentionArgs;

// A run of rows of one sequence, with the query heads of one KV head. The queries are numbered row by row.
typedef struct {
  const AttentionArgs *args;
  i64 kv_head;
  i64 first_row;
  i64 queries_per_row;
  i64 num_queries;
} Span;

// One head of one row. It attends to the positions from `first_position` to `position`, inclusive.
typedef struct {
  const float *vector;
  float *out;
  i64 first_position;
  i64 position;
  uint32_t tree_mask;
  float sink;  // Minus infinity stands for no sink.
} Query;

void attend_to_floats(const Span *span);
void attend_to_integers(const Span *span);

// Returns how far before a row's own slot its earliest hidden slot is.
INLINE int tree_mask_length(uint32_t tree_mask) { return tree_mask ? 32 - __builtin_clz(tree_mask) : 0; }

// Returns whether a row's mask hides the slot that is `distance` before the row's own slot.
INLINE int is_hidden(uint32_t tree_mask, i64 distance) { return distance && (tree_mask >> (distance - 1) & 1); }

// Returns the first position that a row attends to. A row always attends to its own position.
INLINE i64 first_visible_position(const AttentionArgs *args, i64 row) {
  const i64 position = args->batch.positions[row];
  const i64 window_start = position + 1 - args->window;
  return min64(position, max64(args->lowest_position, window_start));
}

// Returns the first slot of the first block that any of these rows needs.
INLINE i64 first_needed_slot(const AttentionArgs *args, i64 first_row, i64 last_row) {
  i64 slot = INT64_MAX;
  for (i64 row = first_row; row <= last_row; row++) {
    const i64 tree_start = row_slot(&args->batch, row) - tree_mask_length(args->batch.tree_masks[row]);
    slot = min64(slot, min64(first_visible_position(args, row), tree_start));
  }
  return slot - slot % BLOCK_SIZE;
}

INLINE float score_scale(const AttentionArgs *args) {
  if (args->scale) return args->scale;
  return 1 / sqrtf(args->batch.cache.head_size);
}

INLINE const int32_t *block_table_of(const Span *span) {
  const PagedBatch *batch = &span->args->batch;
  return batch->block_tables + batch->table_starts[span->first_row];
}

INLINE i64 row_of(const Span *span, i64 query) { return span->first_row + query / span->queries_per_row; }

INLINE Query query_of(const Span *span, i64 query) {
  const AttentionArgs *args = span->args;
  const PagedBatch *batch = &args->batch;
  const i64 row = row_of(span, query);
  const i64 head = span->kv_head * span->queries_per_row + query % span->queries_per_row;
  return (Query){
      .vector = qkv_head(batch, row, head),
      .out = args->out + (row * batch->num_heads + head) * batch->cache.head_size,
      .first_position = first_visible_position(args, row),
      .position = batch->positions[row],
      .tree_mask = batch->tree_masks[row],
      .sink = args->sinks ? args->sinks[head] : -INFINITY,
  };
}
