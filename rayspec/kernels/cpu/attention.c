// Causal attention over the paged KV cache.
//
// A work item is one KV head and one span, which is a run of rows of one sequence. The span's queries for that KV head
// are cut into tiles. A tile computes all of its scores, takes their softmax, and then sums the weighted values.
#include "paged.h"

#define MAX_TILE_QUERIES (LANES == 16 ? 12 : 6)  // A tile's queries share one read of the cache.
#define MAX_SUM_VECTORS (2 * MAX_TILE_QUERIES)   // This many vectors of sums stay in registers.
#define SPAN_QUERIES 48

// A tile of few queries scores up to this many blocks side by side, so that it still fills the pipeline.
#define MAX_BLOCKS_AT_ONCE 4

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

typedef struct {
  AttentionArgs args;
  const i64 *span_starts;  // [num_spans + 1]. The first row of each span, and then the number of rows.
  i64 num_spans;
} Spans;

// One head of one row. It attends to the positions from `first_position` to `position`, inclusive.
typedef struct {
  float *out;
  i64 first_position;
  i64 position;
  uint32_t tree_mask;
  float sink;  // Minus infinity stands for no sink.
} Query;

// Some queries of one sequence and one KV head. The tile leaves out the blocks that none of its queries needs, so its
// slots and positions count from the start of `block_table`.
typedef struct {
  const KVCache *cache;
  const int32_t *block_table;
  i64 kv_head;
  i64 num_slots;
  i64 score_stride;
  float scale;
  float cap;
  int is_cache_cold;  // No earlier tile has fetched these blocks from memory.
  Query queries[MAX_TILE_QUERIES];
  float *query_vectors;  // [head_size, MAX_TILE_QUERIES]
  float *scores;         // [MAX_TILE_QUERIES, score_stride]
} Tile;

INLINE vec_f32 load_cached(int type, const char *head, i64 index) {
  if (type == TYPE_FLOAT32) return load(head + 4 * index);
  return load_f16(head + 2 * index);
}

// ---- Scores ----

// Writes each query's scaled products with every key of the tile's blocks. `type` and `num_queries` are constants.
INLINE void compute_scores(const int type, const int num_queries, const Tile *tile) {
  const KVCache *cache = tile->cache;
  const int blocks_at_once = min64(MAX_BLOCKS_AT_ONCE, max64(1, MAX_SUM_VECTORS / num_queries / BLOCK_VECTORS));
  const int num_vectors = blocks_at_once * BLOCK_VECTORS;
  const i64 last_block = (tile->num_slots - 1) / BLOCK_SIZE;
  const i64 dimension_bytes = BLOCK_SIZE * element_bytes(type);
  const float scale = tile->scale;

  for (i64 first_block = 0; first_block <= last_block; first_block += blocks_at_once) {
    // Beyond the end of the table, the last block is read again. The softmax masks those scores.
    const char *keys[MAX_BLOCKS_AT_ONCE];
    const char *later_keys[MAX_BLOCKS_AT_ONCE];
    const char *values[MAX_BLOCKS_AT_ONCE];
    UNROLL for (int b = 0; b < blocks_at_once; b++) {
      const i64 block = tile->block_table[min64(first_block + b, last_block)];
      const i64 later_block = tile->block_table[min64(first_block + b + max64(blocks_at_once, 2), last_block)];
      keys[b] = block_keys(cache, block, tile->kv_head);
      later_keys[b] = block_keys(cache, later_block, tile->kv_head);
      values[b] = block_values(cache, block, tile->kv_head);
    }

    vec_f32 sums[MAX_TILE_QUERIES][MAX_BLOCKS_AT_ONCE * BLOCK_VECTORS];
    UNROLL for (int q = 0; q < num_queries; q++) {
      UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = splat(0);
    }

    for (i64 d = 0; d < cache->head_size; d++) {
      if (tile->is_cache_cold && d * dimension_bytes % CACHE_LINE == 0) {
        UNROLL for (int b = 0; b < blocks_at_once; b++) {
          prefetch_l2(later_keys[b] + d * dimension_bytes);
          prefetch_l2(values[b] + d * dimension_bytes);
        }
      }

      vec_f32 key[MAX_BLOCKS_AT_ONCE * BLOCK_VECTORS];
      UNROLL for (int v = 0; v < num_vectors; v++) {
        key[v] = load_cached(type, keys[v / BLOCK_VECTORS], d * BLOCK_SIZE + v % BLOCK_VECTORS * LANES);
      }
      UNROLL for (int q = 0; q < num_queries; q++) {
        const vec_f32 query = splat(tile->query_vectors[d * MAX_TILE_QUERIES + q]);
        UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = accumulate(sums[q][v], query, key[v]);
      }
    }

    UNROLL for (int q = 0; q < num_queries; q++) {
      UNROLL for (int v = 0; v < num_vectors; v++) {
        store(tile->scores + q * tile->score_stride + first_block * BLOCK_SIZE + v * LANES, sums[q][v] * scale);
      }
    }
  }
}

// ---- Softmax ----

// Returns how far before a row's own slot its earliest hidden slot is.
INLINE int tree_mask_length(uint32_t tree_mask) { return tree_mask ? 32 - __builtin_clz(tree_mask) : 0; }

// Returns whether a row's mask hides the slot that is `distance` before the row's own slot.
INLINE int is_hidden(uint32_t tree_mask, i64 distance) { return distance && (tree_mask >> (distance - 1) & 1); }

// Moves the scores of a tree node's ancestors from their slots to their positions, so that the softmax sums them as it
// would in a chain. For a node C whose mask hides the slot of B', the scores [A B' B C] become [A B C].
INLINE void move_scores_to_positions(float *scores, i64 slot, uint32_t tree_mask) {
  const int mask_length = tree_mask_length(tree_mask);
  i64 position = slot - mask_length;
  for (i64 distance = mask_length; distance >= 0; distance--) {
    if (is_hidden(tree_mask, distance)) continue;
    scores[position] = scores[slot - distance];
    position++;
  }
}

// Undoes `move_scores_to_positions`, and gives the hidden slots weight zero. So [A B C] becomes [A 0 B C].
INLINE void move_weights_to_slots(float *weights, i64 slot, i64 position, uint32_t tree_mask) {
  const int mask_length = tree_mask_length(tree_mask);
  for (i64 distance = 0; distance <= mask_length; distance++) {
    if (is_hidden(tree_mask, distance)) {
      weights[slot - distance] = 0;
    } else {
      weights[slot - distance] = weights[position];
      position--;
    }
  }
}

// Turns one query's scores into weights that are not yet normalised, and returns their sum. The slots that the query
// cannot see get weight zero, and adding zero changes no bit.
static float softmax_in_place(float *scores, const Query *query, i64 num_slots, float cap) {
  const i64 slot = query->position + __builtin_popcount(query->tree_mask);
  const i64 end = ceil_div(num_slots, REDUCTION_LANES) * REDUCTION_LANES;

  if (cap) {
    for (i64 i = 0; i < end; i += LANES) store(scores + i, soft_cap(load(scores + i), cap));
  }
  if (query->tree_mask) move_scores_to_positions(scores, slot, query->tree_mask);
  for (i64 i = 0; i < query->first_position; i++) scores[i] = -INFINITY;
  for (i64 i = query->position + 1; i < end; i++) scores[i] = -INFINITY;

  vec_f32 peaks = splat(query->sink);
  for (i64 i = 0; i < end; i += LANES) peaks = maximum(load(scores + i), peaks);
  const float peak = reduce_max(peaks);

  vec_f32 sums[REDUCTION_VECTORS] = {0};
  for (i64 i = 0; i < end; i += REDUCTION_LANES) {
    UNROLL for (int v = 0; v < REDUCTION_VECTORS; v++) {
      const vec_f32 weights = exponential(load(scores + i + v * LANES) - peak);
      store(scores + i + v * LANES, weights);
      sums[v] += weights;
    }
  }
  if (query->tree_mask) move_weights_to_slots(scores, slot, query->position, query->tree_mask);

  float sink_weight = 0;
  if (query->sink > -INFINITY) sink_weight = scalar_exponential(query->sink - peak);
  return reduce_sum(sums) + sink_weight;
}

// ---- Values ----

// Writes `num_vectors` vectors of each query's result, from dimension `d` on. The first three parameters are constants.
INLINE void sum_values(const int type, const int num_queries, const int num_vectors, const Tile *tile,
                       const float *weight_totals, i64 d) {
  const KVCache *cache = tile->cache;
  vec_f32 sums[MAX_TILE_QUERIES][4];
  UNROLL for (int q = 0; q < num_queries; q++) {
    UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = splat(0);
  }

  for (i64 first_slot = 0; first_slot < tile->num_slots; first_slot += BLOCK_SIZE) {
    const i64 block = tile->block_table[first_slot / BLOCK_SIZE];
    const i64 next_block = tile->block_table[min64(first_slot + BLOCK_SIZE, tile->num_slots - 1) / BLOCK_SIZE];
    const char *values = block_values(cache, block, tile->kv_head);
    const char *next_values = block_values(cache, next_block, tile->kv_head);
    const i64 slots_in_block = min64(BLOCK_SIZE, tile->num_slots - first_slot);

    for (i64 slot = 0; slot < slots_in_block; slot++) {
      const i64 index = slot * cache->value_width + d;
      __builtin_prefetch(next_values + index * element_bytes(type));
      vec_f32 value[4];
      UNROLL for (int v = 0; v < num_vectors; v++) value[v] = load_cached(type, values, index + v * LANES);
      UNROLL for (int q = 0; q < num_queries; q++) {
        const vec_f32 weight = splat(tile->scores[q * tile->score_stride + first_slot + slot]);
        UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = accumulate(sums[q][v], weight, value[v]);
      }
    }
  }

  UNROLL for (int q = 0; q < num_queries; q++) {
    UNROLL for (int v = 0; v < num_vectors; v++) {
      const i64 remaining = cache->head_size - d - v * LANES;
      store_partial(tile->queries[q].out + d + v * LANES, sums[q][v] / weight_totals[q], remaining);
    }
  }
}

// ---- Tiles and spans ----

INLINE void attend(const int type, const int num_queries, const Tile *tile) {
  compute_scores(type, num_queries, tile);

  float weight_totals[MAX_TILE_QUERIES];
  for (int q = 0; q < num_queries; q++) {
    float *scores = tile->scores + q * tile->score_stride;
    weight_totals[q] = softmax_in_place(scores, &tile->queries[q], tile->num_slots, tile->cap);
  }

  // A tile of few queries has the registers to sum four vectors of dimensions at once.
  i64 d = 0;
  if (num_queries <= 3) {
    for (; d + 4 * LANES <= tile->cache->head_size; d += 4 * LANES) {
      sum_values(type, num_queries, 4, tile, weight_totals, d);
    }
  }
  for (; d < tile->cache->head_size; d += 2 * LANES) sum_values(type, num_queries, 2, tile, weight_totals, d);
}

// Calls the copy of `attend` that has the cache's type and this number of queries as constants.
static void attend_tile(const Tile *tile, int num_queries) {
#define TILE_CASE(size)                                                                               \
  case size:                                                                                          \
    if (size > MAX_TILE_QUERIES) break;                                                               \
    if (tile->cache->type == TYPE_FLOAT32) attend(TYPE_FLOAT32, min64(size, MAX_TILE_QUERIES), tile); \
    else attend(TYPE_FLOAT16, min64(size, MAX_TILE_QUERIES), tile);                                   \
    break;

  switch (num_queries) { FOR_EACH_TILE_SIZE(TILE_CASE) }
}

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

// Makes one head of one row the tile's query `q`. The tile's positions count from `first_slot`.
INLINE void set_query(Tile *tile, int q, const AttentionArgs *args, i64 row, i64 head, i64 first_slot) {
  const PagedBatch *batch = &args->batch;
  const i64 head_size = batch->cache.head_size;
  const float *vector = qkv_head(batch, row, head);
  for (i64 d = 0; d < head_size; d++) tile->query_vectors[d * MAX_TILE_QUERIES + q] = vector[d];

  tile->queries[q] = (Query){
      .out = args->out + (row * batch->num_heads + head) * head_size,
      .first_position = first_visible_position(args, row) - first_slot,
      .position = batch->positions[row] - first_slot,
      .tree_mask = batch->tree_masks[row],
      .sink = args->sinks ? args->sinks[head] : -INFINITY,
  };
}

static void attend_span(const void *context, i64 item) {
  const Spans *spans = context;
  const AttentionArgs *args = &spans->args;
  const PagedBatch *batch = &args->batch;
  const i64 head_size = batch->cache.head_size;
  const i64 span = item % spans->num_spans;
  const i64 span_start = spans->span_starts[span];

  // The span's queries are numbered row by row. Each row has `group_size` heads that use this KV head.
  const i64 group_size = batch->num_heads / batch->cache.num_kv_heads;
  const i64 span_queries = (spans->span_starts[span + 1] - span_start) * group_size;
  const i64 num_tiles = ceil_div(span_queries, MAX_TILE_QUERIES);

  Tile tile = {.cache = &batch->cache, .kv_head = item / spans->num_spans, .cap = args->cap};
  tile.scale = args->scale ? (float)args->scale : 1 / sqrtf(head_size);

  for (i64 index = 0; index < num_tiles; index++) {
    const i64 first_query = span_queries * index / num_tiles;
    const i64 num_queries = span_queries * (index + 1) / num_tiles - first_query;
    const i64 first_row = span_start + first_query / group_size;
    const i64 last_row = span_start + (first_query + num_queries - 1) / group_size;
    const i64 first_slot = first_needed_slot(args, first_row, last_row);

    tile.block_table = batch->block_tables + batch->table_starts[span_start] + first_slot / BLOCK_SIZE;
    tile.num_slots = row_slot(batch, last_row) + 1 - first_slot;
    tile.is_cache_cold = index == 0;

    // An odd number of blocks in the stride spreads the queries' scores over the cache sets.
    const i64 scored_blocks = ceil_div(tile.num_slots, BLOCK_SIZE) + MAX_BLOCKS_AT_ONCE - 1;
    tile.score_stride = (scored_blocks | 1) * BLOCK_SIZE;
    tile.scores = scratch(SCRATCH_ITEM, MAX_TILE_QUERIES * (tile.score_stride + head_size) * sizeof(float));
    tile.query_vectors = tile.scores + MAX_TILE_QUERIES * tile.score_stride;

    for (int q = 0; q < num_queries; q++) {
      const i64 row = span_start + (first_query + q) / group_size;
      const i64 head = tile.kv_head * group_size + (first_query + q) % group_size;
      set_query(&tile, q, args, row, head, first_slot);
    }
    attend_tile(&tile, num_queries);
  }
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
