// Attention over a cache of floats.
//
// A tile of queries computes all of its scores, takes their softmax, and then sums the weighted values.
#include "attention.h"
#include "prefetcher.h"
#include "weight_types.h"

// This many vectors of sums stay in registers, beside four vectors of keys or values.
#define MAX_SUM_VECTORS (LANES == 16 ? 24 : 8)

// A tile of few queries scores up to this many blocks side by side, so that it still fills the pipeline.
#define MAX_BLOCKS_AT_ONCE 4

#define L2_BYTES (256 << 10)  // This much of the L2 cache is left for keys and values, on any CPU.

// A tile goes through the keys, and then through the values, in chunks of this many slots.
#define CHUNK (NUM_STREAMS * BLOCK_SIZE)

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
  int is_in_l2;  // An earlier tile has read these blocks, and they are few enough to have stayed in the L2 cache.
  Query queries[MAX_TILE_QUERIES];
  const char **lines;    // This is the prefetcher's list.
  float *query_vectors;  // [head_size, MAX_TILE_QUERIES]
  float *totals;         // [MAX_TILE_QUERIES, value_width]
  float *scores;         // [MAX_TILE_QUERIES, score_stride]
} Tile;

INLINE vec_f32 load_cached(int type, const char *head, i64 index) {
  if (type == TYPE_FLOAT32) return load(head + 4 * index);
  return load_f16(head + 2 * index);
}

// Plans to fetch the keys or the values of the chunk at `start`, within so many steps. If there is no need, the
// prefetcher has no list of lines.
static NO_INLINE Prefetcher prefetch_chunk(const Tile *tile, int of_values, i64 start, i64 num_steps) {
  const KVCache *cache = tile->cache;
  if (tile->is_in_l2) return (Prefetcher){0};

  const char *streams[NUM_STREAMS];
  for (int i = 0; i < NUM_STREAMS; i++) {
    const i64 block = tile->block_table[min64(start + i * BLOCK_SIZE, tile->num_slots - 1) / BLOCK_SIZE];
    streams[i] = of_values ? block_values(cache, block, tile->kv_head) : block_keys(cache, block, tile->kv_head);
  }
  return plan_prefetch(tile->lines, streams, of_values ? value_head_bytes(cache) : key_head_bytes(cache), num_steps);
}

// ---- Scores ----

// Returns how many blocks a tile scores at once. The number divides the blocks of a chunk.
INLINE int blocks_side_by_side(const int num_queries) {
  const int num_that_fit = MAX_SUM_VECTORS / (BLOCK_VECTORS * num_queries);
  if (num_that_fit >= MAX_BLOCKS_AT_ONCE) return MAX_BLOCKS_AT_ONCE;
  return num_that_fit >= 2 ? 2 : 1;
}

// Writes each query's scaled products with the keys of the chunk at `start`. The first two parameters are constants.
INLINE void compute_scores(const int type, const int num_queries, const Tile *tile, i64 start) {
  const KVCache *cache = tile->cache;
  const int blocks_at_once = blocks_side_by_side(num_queries);
  const int lines_per_dimension = ceil_div(blocks_at_once, 2);
  const int num_vectors = blocks_at_once * BLOCK_VECTORS;
  const i64 last_block = (min64(start + CHUNK, tile->num_slots) - 1) / BLOCK_SIZE;
  const float scale = tile->scale;

  // After the last keys come the first values.
  const int is_last = start + CHUNK >= tile->num_slots;
  const i64 num_turns = ceil_div(last_block + 1 - start / BLOCK_SIZE, blocks_at_once);
  const i64 num_steps = num_turns * cache->head_size * lines_per_dimension;
  Prefetcher prefetcher = prefetch_chunk(tile, is_last, is_last ? 0 : start + CHUNK, num_steps);

  for (i64 first_block = start / BLOCK_SIZE; first_block <= last_block; first_block += blocks_at_once) {
    // Beyond the end of the table, the last block is read again. The softmax masks those scores.
    const char *keys[MAX_BLOCKS_AT_ONCE];
    UNROLL for (int b = 0; b < blocks_at_once; b++) {
      keys[b] = block_keys(cache, tile->block_table[min64(first_block + b, last_block)], tile->kv_head);
    }

    vec_f32 sums[MAX_TILE_QUERIES][MAX_BLOCKS_AT_ONCE * BLOCK_VECTORS];
    UNROLL for (int q = 0; q < num_queries; q++) {
      UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = splat(0);
    }

    for (i64 d = 0; d < cache->head_size; d++) {
      if (prefetcher.lines) {
        UNROLL for (int line = 0; line < lines_per_dimension; line++) prefetch_step(&prefetcher);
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
  const i64 end = round_up(num_slots, REDUCTION_LANES);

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

// Adds the weighted values of the chunk at `start` to `num_vectors` vectors of each query's totals, from dimension `d`
// on. The first three parameters are constants.
INLINE void sum_dimensions(const int type, const int num_queries, const int num_vectors, const Tile *tile, i64 start,
                           i64 d, const float weights[][CHUNK], Prefetcher *prefetcher) {
  const KVCache *cache = tile->cache;
  const i64 width = cache->value_width;
  const i64 end = min64(start + CHUNK, tile->num_slots);
  vec_f32 sums[MAX_TILE_QUERIES][4];
  UNROLL for (int q = 0; q < num_queries; q++) {
    UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = load(tile->totals + q * width + d + v * LANES);
  }

  for (i64 first_slot = start; first_slot < end; first_slot += BLOCK_SIZE) {
    const char *values = block_values(cache, tile->block_table[first_slot / BLOCK_SIZE], tile->kv_head);
    const i64 slots_in_block = min64(BLOCK_SIZE, end - first_slot);

    for (i64 slot = 0; slot < slots_in_block; slot++) {
      if (prefetcher->lines) prefetch_step(prefetcher);
      vec_f32 value[4];
      UNROLL for (int v = 0; v < num_vectors; v++) value[v] = load_cached(type, values, slot * width + d + v * LANES);
      UNROLL for (int q = 0; q < num_queries; q++) {
        const vec_f32 weight = splat(weights[q][first_slot - start + slot]);
        UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = accumulate(sums[q][v], weight, value[v]);
      }
    }
  }

  UNROLL for (int q = 0; q < num_queries; q++) {
    UNROLL for (int v = 0; v < num_vectors; v++) store(tile->totals + q * width + d + v * LANES, sums[q][v]);
  }
}

// Adds the weighted values of the chunk at `start` to each query's totals.
INLINE void sum_values(const int type, const int num_queries, const Tile *tile, i64 start) {
  const i64 head_size = tile->cache->head_size;

  // With a constant stride between the queries' weights, the inner loop needs fewer instructions.
  float weights[MAX_TILE_QUERIES][CHUNK];
  for (i64 slot = 0; slot < min64(CHUNK, tile->num_slots - start); slot += LANES) {
    UNROLL for (int q = 0; q < num_queries; q++) {
      store(weights[q] + slot, load(tile->scores + q * tile->score_stride + start + slot));
    }
  }

  // A tile of few queries has the registers to sum four vectors of dimensions at once.
  const i64 num_wide_turns = 4 * num_queries <= MAX_SUM_VECTORS ? head_size / (4 * LANES) : 0;
  const i64 narrow_start = num_wide_turns * 4 * LANES;
  const i64 num_turns = num_wide_turns + ceil_div(head_size - narrow_start, 2 * LANES);
  Prefetcher prefetcher = prefetch_chunk(tile, /* of_values */ 1, start + CHUNK, num_turns * CHUNK);

  for (i64 d = 0; d < narrow_start; d += 4 * LANES) {
    sum_dimensions(type, num_queries, 4, tile, start, d, weights, &prefetcher);
  }
  for (i64 d = narrow_start; d < head_size; d += 2 * LANES) {
    sum_dimensions(type, num_queries, 2, tile, start, d, weights, &prefetcher);
  }
}

// ---- Tiles and spans ----

// Computes a chunk's scores, or sums its values, in the copy of the kernel that has the cache's type and the number
// of queries as constants.
static NO_INLINE void multiply_chunk(const Tile *tile, int num_queries, int by_values, i64 start) {
#define TILE_CASE(size)                                                       \
  case size:                                                                  \
    if (size > MAX_TILE_QUERIES) break;                                       \
    if (by_values && is_float32) sum_values(TYPE_FLOAT32, size, tile, start); \
    else if (by_values) sum_values(TYPE_FLOAT16, size, tile, start);          \
    else if (is_float32) compute_scores(TYPE_FLOAT32, size, tile, start);     \
    else compute_scores(TYPE_FLOAT16, size, tile, start);                     \
    break;

  const int is_float32 = tile->cache->element_bytes == 4;
  switch (num_queries) { FOR_EACH_TILE_SIZE(TILE_CASE) }
}

static void attend_tile(const Tile *tile, int num_queries) {
  const i64 head_size = tile->cache->head_size;
  const i64 width = tile->cache->value_width;
  for (i64 start = 0; start < tile->num_slots; start += CHUNK) {
    multiply_chunk(tile, num_queries, /* by_values */ 0, start);
  }

  float weight_totals[MAX_TILE_QUERIES];
  for (int q = 0; q < num_queries; q++) {
    float *scores = tile->scores + q * tile->score_stride;
    weight_totals[q] = softmax_in_place(scores, &tile->queries[q], tile->num_slots, tile->cap);
  }

  memset(tile->totals, 0, num_queries * width * sizeof(float));
  for (i64 start = 0; start < tile->num_slots; start += CHUNK) {
    multiply_chunk(tile, num_queries, /* by_values */ 1, start);
  }

  for (int q = 0; q < num_queries; q++) {
    for (i64 d = 0; d < head_size; d += LANES) {
      store_partial(tile->queries[q].out + d, load(tile->totals + q * width + d) / weight_totals[q], head_size - d);
    }
  }
}

void attend_to_floats(const Span *span) {
  const AttentionArgs *args = span->args;
  const PagedBatch *batch = &args->batch;
  const i64 head_size = batch->cache.head_size;
  const i64 width = batch->cache.value_width;
  const i64 list_bytes = line_list_bytes(value_head_bytes(&batch->cache));
  const i64 num_tiles = ceil_div(span->num_queries, MAX_TILE_QUERIES);
  Tile tile = {.cache = &batch->cache, .kv_head = span->kv_head, .scale = score_scale(args), .cap = args->cap};

  for (i64 index = 0; index < num_tiles; index++) {
    const i64 first_query = span->num_queries * index / num_tiles;
    const i64 num_queries = span->num_queries * (index + 1) / num_tiles - first_query;
    const i64 last_row = row_of(span, first_query + num_queries - 1);
    const i64 first_slot = first_needed_slot(args, row_of(span, first_query), last_row);

    tile.block_table = block_table_of(span) + first_slot / BLOCK_SIZE;
    tile.num_slots = row_slot(batch, last_row) + 1 - first_slot;
    tile.is_in_l2 = index > 0 && 2 * tile.num_slots * width * batch->cache.element_bytes <= L2_BYTES;

    // An odd number of blocks in the stride spreads the queries' scores over the cache sets.
    const i64 scored_blocks = ceil_div(tile.num_slots, BLOCK_SIZE) + MAX_BLOCKS_AT_ONCE - 1;
    tile.score_stride = (scored_blocks | 1) * BLOCK_SIZE;
    const i64 floats_per_query = tile.score_stride + width + head_size;
    tile.lines = scratch(SCRATCH_ITEM, list_bytes + MAX_TILE_QUERIES * floats_per_query * sizeof(float));
    tile.scores = (float *)((char *)tile.lines + list_bytes);
    tile.totals = tile.scores + MAX_TILE_QUERIES * tile.score_stride;
    tile.query_vectors = tile.totals + MAX_TILE_QUERIES * width;

    for (int q = 0; q < num_queries; q++) {
      Query *query = &tile.queries[q];
      *query = query_of(span, first_query + q);
      query->first_position -= first_slot;
      query->position -= first_slot;
      for (i64 d = 0; d < head_size; d++) tile.query_vectors[d * MAX_TILE_QUERIES + q] = query->vector[d];
    }
    attend_tile(&tile, num_queries);
  }
}
