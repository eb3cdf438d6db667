// Attention over a cache of integers. Both of its products multiply 16-bit integers, twice as many at a time as floats.
//
// The context is cut into chunks of CHUNK positions, counted from position 0, and the softmax is online.
// A *code* is a quantised number, which stands for the code times a scale. For each chunk:
//
//   1. The keys are multiplied by the queries' codes.
//   2. Each query turns its scores into weights, multiplies them by the values' scales, and rounds them to codes.
//   3. The values are multiplied by those codes. The products are scaled, and added to the query's totals.
//
// So the cache is read once for all the queries of a span. Integer sums are exact, and the floats are added in the
// order of the positions. A position that a query cannot see changes no bit.
#include "attention.h"
#include "head_quantization.h"
#include "prefetcher.h"

#define CHUNK 64

// A tree's node lies at most this many slots after its position. A chunk that holds a tree reads that much further.
#define TREE_SLOTS 32
#define MAX_CHUNK_SLOTS (CHUNK + TREE_SLOTS)

// A chunk's sum of weights times values must fit in 32 bits.
#define MAX_WEIGHT_CODE (INT32_MAX / MAX_INT16_CODE / CHUNK)

#define LOG2_E 1.44269504f

// A query, and its softmax over the chunks so far. Scores are in base 2.
typedef struct {
  vec_f32 mass[REDUCTION_VECTORS];  // These partial sums add up to the sum of 2^(score - peak).
  Query query;
  float score_scale;   // This turns a product of codes, times the key's scale, into a score.
  float peak;          // This is the highest score so far.
  float weight_scale;  // This is the scale of the present chunk's weight codes.
} Softmax;

// The state of one span.
typedef struct {
  const KVCache *cache;
  const int32_t *block_table;
  i64 kv_head;
  i64 first_slot;  // The span reads the slots from this one up to `end_slot`. The first slot begins a block.
  i64 end_slot;
  i64 num_queries;
  float cap;

  // These buffers are in the thread's scratch memory.
  const char **lines;     // This is the prefetcher's list.
  Softmax *softmaxes;     // [num_queries]
  float *totals;          // [num_queries, value_width]
  float *products;        // [num_queries, MAX_CHUNK_SLOTS]
  int16_t *weight_codes;  // [num_queries, MAX_CHUNK_SLOTS]
  int16_t *query_codes;   // Each tile has [head_size / 2, the tile's queries, 2].

  // The remaining fields describe the present chunk.
  i64 num_slots;
  const char *keys[MAX_CHUNK_SLOTS / BLOCK_SIZE];
  const char *values[MAX_CHUNK_SLOTS / BLOCK_SIZE];
  float key_scales[MAX_CHUNK_SLOTS];
  float value_scales[MAX_CHUNK_SLOTS];
  Prefetcher prefetcher;
} Attention;

INLINE i64 tile_size(const Attention *attention, i64 first_query) {
  return min64(MAX_TILE_QUERIES, attention->num_queries - first_query);
}

// ---- Products ----
//
// A lane multiplies two codes of a query by two codes of the cache, and adds both products. For keys those are two
// neighbouring dimensions, and for values two neighbouring slots. The cache's codes are paired up in registers.

// Loads 2 * LANES codes of `size` bytes, which is a constant. With 16 lanes, the last 16 codes are at `rest`.
INLINE vec_i16 load_codes(const int size, const char *codes, const char *rest) {
#if LANES == 16
  if (size == 1) return (vec_i16)_mm512_cvtepi8_epi16(_mm256_loadu2_m128i((const void *)rest, (const void *)codes));
  const __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)codes));
  return (vec_i16)_mm512_inserti64x4(first, _mm256_loadu_si256((const void *)rest), 1);
#else
  return size == 1 ? load_i8_as_i16(codes) : (vec_i16)load(codes);
#endif
}

// Pairs up the first four (`half` 0) or the last four (`half` 1) of every eight codes. On x86 that is one instruction.
INLINE vec_i16 pair_up(vec_i16 first, vec_i16 second, const int half) {
#if LANES == 16
  return (vec_i16)(half ? _mm512_unpackhi_epi16((__m512i)first, (__m512i)second)
                        : _mm512_unpacklo_epi16((__m512i)first, (__m512i)second));
#elif LANES == 8
  return (vec_i16)(half ? _mm256_unpackhi_epi16((__m256i)first, (__m256i)second)
                        : _mm256_unpacklo_epi16((__m256i)first, (__m256i)second));
#else
  vec_i16 pairs;
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    pairs[2 * lane] = first[4 * half + lane];
    pairs[2 * lane + 1] = second[4 * half + lane];
  }
  return pairs;
#endif
}

// Returns vector `v` of a query's sums as floats, in the order that the codes had before `pair_up`.
INLINE vec_f32 in_column_order(const vec_i32 sums[2], const int v) {
  vec_i32 ordered;
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    const int column = v * LANES + lane;
    ordered[lane] = sums[column / 4 % 2][column / 8 * 4 + column % 4];
  }
  return to_f32(ordered);
}

// Adds the products of two rows of the cache with each query's two codes. `num_queries` is a constant.
INLINE void multiply_pair(const int num_queries, const int16_t *codes, i64 code_stride, vec_i16 first, vec_i16 second,
                          vec_i32 sums[MAX_TILE_QUERIES][2]) {
  const vec_i16 left = pair_up(first, second, 0);
  const vec_i16 right = pair_up(first, second, 1);
  UNROLL for (int q = 0; q < num_queries; q++) {
    const int32_t both_codes = *(const int32_t *)(codes + q * code_stride);
    const vec_i16 repeated = (vec_i16)(both_codes + (vec_i32){0});
    sums[q][0] = accumulate_i16_pairs(sums[q][0], repeated, left);
    sums[q][1] = accumulate_i16_pairs(sums[q][1], repeated, right);
  }
}

// Writes the products of a tile's queries with the chunk's keys. The first two parameters are constants.
INLINE void multiply_keys(const int size, const int num_queries, Attention *attention, i64 first_query) {
  const i64 head_size = attention->cache->head_size;
  const i64 row_bytes = BLOCK_SIZE * size;
  const int16_t *codes = attention->query_codes + first_query * head_size;
  float *products = attention->products + first_query * MAX_CHUNK_SLOTS;
  Prefetcher prefetcher = attention->prefetcher;

  for (i64 slot = 0; slot < attention->num_slots; slot += 2 * LANES) {
    const char *keys = attention->keys[slot / BLOCK_SIZE] + slot % BLOCK_SIZE * size;
    const char *rest = attention->keys[(slot + LANES) / BLOCK_SIZE];
    vec_i32 sums[MAX_TILE_QUERIES][2] = {0};
    NO_UNROLL for (i64 d = 0; d < head_size; d += 2) {
      prefetch_step(&prefetcher);
      const vec_i16 first = load_codes(size, keys + d * row_bytes, rest + d * row_bytes);
      const vec_i16 second = load_codes(size, keys + (d + 1) * row_bytes, rest + (d + 1) * row_bytes);
      multiply_pair(num_queries, codes + d * num_queries, 2, first, second, sums);
    }

    UNROLL for (int q = 0; q < num_queries; q++) {
      UNROLL for (int v = 0; v < 2; v++) {
        store(products + q * MAX_CHUNK_SLOTS + slot + v * LANES, in_column_order(sums[q], v));
      }
    }
  }
  attention->prefetcher = prefetcher;
}

// Adds the chunk's values, times their weights, to the totals of a tile's queries.
INLINE void multiply_values(const int size, const int num_queries, Attention *attention, i64 first_query) {
  const i64 width = attention->cache->value_width;
  const i64 row_bytes = width * size;
  const int16_t *codes = attention->weight_codes + first_query * MAX_CHUNK_SLOTS;
  const Softmax *softmaxes = attention->softmaxes + first_query;
  float *totals = attention->totals + first_query * width;
  Prefetcher prefetcher = attention->prefetcher;

  for (i64 d = 0; d < width; d += 2 * LANES) {
    vec_i32 sums[MAX_TILE_QUERIES][2] = {0};
    for (i64 first_slot = 0; first_slot < attention->num_slots; first_slot += BLOCK_SIZE) {
      const char *values = attention->values[first_slot / BLOCK_SIZE] + d * size;
      NO_UNROLL for (i64 slot = first_slot; slot < first_slot + BLOCK_SIZE; slot += 2) {
        prefetch_step(&prefetcher);
        const vec_i16 first = load_codes(size, values, values + LANES * size);
        const vec_i16 second = load_codes(size, values + row_bytes, values + row_bytes + LANES * size);
        multiply_pair(num_queries, codes + slot, MAX_CHUNK_SLOTS, first, second, sums);
        values += 2 * row_bytes;
      }
    }

    UNROLL for (int q = 0; q < num_queries; q++) {
      UNROLL for (int v = 0; v < 2; v++) {
        float *total = totals + q * width + d + v * LANES;
        store(total, fmadd(in_column_order(sums[q], v), splat(softmaxes[q].weight_scale), load(total)));
      }
    }
  }
  attention->prefetcher = prefetcher;
}

INLINE void multiply_tile(const int num_queries, Attention *attention, int by_values, i64 first_query) {
  const int is_int8 = attention->cache->element_bytes == 1;
  if (by_values && is_int8) multiply_values(1, num_queries, attention, first_query);
  else if (by_values) multiply_values(2, num_queries, attention, first_query);
  else if (is_int8) multiply_keys(1, num_queries, attention, first_query);
  else multiply_keys(2, num_queries, attention, first_query);
}

// Multiplies every tile by the keys or the values, in the copy of the kernel that has the tile's size as a constant.
static NO_INLINE void multiply_tiles(Attention *attention, int by_values) {
#define TILE_CASE(size)                                                                   \
  case size:                                                                              \
    if (size <= MAX_TILE_QUERIES) multiply_tile(size, attention, by_values, first_query); \
    break;

  for (i64 first_query = 0; first_query < attention->num_queries; first_query += MAX_TILE_QUERIES) {
    switch (tile_size(attention, first_query)) { FOR_EACH_TILE_SIZE(TILE_CASE) }
  }
}

// ---- Softmax ----

// Returns 2^x for x up to zero, to about one part in 10,000. The result is exact for 0, and is at least 2^-60.
INLINE vec_f32 power_of_two(vec_f32 x) {
  x = maximum(splat(-60), x);
  const vec_f32 n_in_low_bits = x + ROUNDING_MAGIC;
  const vec_f32 fraction = x - (n_in_low_bits - ROUNDING_MAGIC);

  static const float coefficients[] = {0.24221098f, 0.69328289f, 1};
  vec_f32 series = splat(0.05500910f);
  UNROLL for (int i = 0; i < 3; i++) series = fmadd(series, fraction, splat(coefficients[i]));
  return (vec_f32)((vec_u32)series + ((vec_u32)n_in_low_bits << 23));
}

// Makes a query's mass and totals relative to a higher peak.
INLINE void raise_peak(Softmax *softmax, float *totals, i64 width, float peak) {
  const vec_f32 kept_share = power_of_two(splat(softmax->peak - peak));
  UNROLL for (int v = 0; v < REDUCTION_VECTORS; v++) softmax->mass[v] *= kept_share;
  for (i64 d = 0; d < width; d += LANES) store(totals + d, load(totals + d) * kept_share);
  softmax->peak = peak;
}

// Adds the chunk at position `start` to the softmax of query `q`, and writes the CHUNK weight codes. The inputs and the
// codes are in the order of the positions. `is_masked` is a constant. It may be false if the query sees the whole
// chunk, and the scores have no cap.
INLINE void weigh_positions(const int is_masked, Attention *attention, i64 q, i64 start, const float *products,
                            const float *key_scales, const float *value_scales, int16_t *codes) {
  Softmax *softmax = &attention->softmaxes[q];
  const int32_t first_visible = softmax->query.first_position - start;
  const int32_t last_visible = softmax->query.position - start;
  const i64 width = attention->cache->value_width;

  vec_f32 scores[CHUNK / LANES];
  vec_i32 is_visible[CHUNK / LANES];
  vec_f32 peaks = splat(softmax->peak);
  UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
    scores[v] = load(products + v * LANES) * load(key_scales + v * LANES) * softmax->score_scale;
    if (is_masked) {
      const vec_i32 columns = lane_indices() + v * LANES;
      is_visible[v] = (columns >= first_visible) & (columns <= last_visible);
      if (attention->cap) scores[v] = soft_cap(scores[v], attention->cap);
      scores[v] = where(is_visible[v], scores[v], splat(-INFINITY));
    }
    peaks = maximum(scores[v], peaks);
  }
  if (any_lane(peaks > softmax->peak)) raise_peak(softmax, attention->totals + q * width, width, reduce_max(peaks));

  vec_f32 weights[CHUNK / LANES];
  vec_f32 largest = splat(SMALLEST_PEAK);
  UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
    vec_f32 share = power_of_two(scores[v] - softmax->peak);
    weights[v] = share * load(value_scales + v * LANES);
    if (is_masked) {
      share = where(is_visible[v], share, splat(0));
      weights[v] = where(is_visible[v], weights[v], splat(0));
    }
    softmax->mass[v % REDUCTION_VECTORS] += share;
    largest = maximum(weights[v], largest);
  }

  softmax->weight_scale = reduce_max(largest) * (1.0f / MAX_WEIGHT_CODE);
  const float inverse_scale = 1 / softmax->weight_scale;
  UNROLL for (int v = 0; v < CHUNK / LANES; v++) store_rounded_i16(codes + v * LANES, weights[v] * inverse_scale);
}

// Does what `weigh_positions` does for a query that may not see the whole chunk, and whose ancestors may lie in later
// slots than their positions. The inputs and the codes are in the order of the slots.
static void weigh_slots(Attention *attention, i64 q, i64 start) {
  const Query *query = &attention->softmaxes[q].query;
  const float *products = attention->products + q * MAX_CHUNK_SLOTS;
  int16_t *codes = attention->weight_codes + q * MAX_CHUNK_SLOTS;
  memset(codes, 0, MAX_CHUNK_SLOTS * sizeof(int16_t));
  if (!query->tree_mask) {
    weigh_positions(1, attention, q, start, products, attention->key_scales, attention->value_scales, codes);
    return;
  }

  // Each hidden slot moves the positions from that slot on to the next slot.
  int32_t columns[CHUNK];
  for (int i = 0; i < CHUNK; i++) columns[i] = i;
  const int32_t own_column = query->position + __builtin_popcount(query->tree_mask) - start;
  for (int distance = tree_mask_length(query->tree_mask); distance > 0; distance--) {
    if (!is_hidden(query->tree_mask, distance)) continue;
    for (int i = 0; i < CHUNK; i++) columns[i] += columns[i] >= own_column - distance;
  }

  float path_products[CHUNK];
  float path_key_scales[CHUNK];
  float path_value_scales[CHUNK];
  for (int i = 0; i < CHUNK; i++) {
    path_products[i] = products[columns[i]];
    path_key_scales[i] = attention->key_scales[columns[i]];
    path_value_scales[i] = attention->value_scales[columns[i]];
  }

  int16_t path_codes[CHUNK];
  weigh_positions(1, attention, q, start, path_products, path_key_scales, path_value_scales, path_codes);
  for (int i = 0; i < CHUNK; i++) codes[columns[i]] = path_codes[i];
}

// ---- Chunks and spans ----

// Returns the block of a slot. The nearest block stands in for a block that the span does not need.
INLINE i64 block_of(const Attention *attention, i64 slot) {
  const i64 needed_slot = min64(max64(slot, attention->first_slot), attention->end_slot - 1);
  return attention->block_table[needed_slot / BLOCK_SIZE];
}

// Finds the keys, the values and the scales of the chunk at `start`.
INLINE void locate_chunk(Attention *attention, i64 start) {
  const KVCache *cache = attention->cache;
  for (i64 slot = 0; slot < round_up(attention->num_slots, 2 * BLOCK_SIZE); slot += BLOCK_SIZE) {
    const i64 block = block_of(attention, start + slot);
    attention->keys[slot / BLOCK_SIZE] = block_keys(cache, block, attention->kv_head);
    attention->values[slot / BLOCK_SIZE] = block_values(cache, block, attention->kv_head);

    const i64 scale_index = block_scales(cache, block, attention->kv_head);
    memcpy(attention->key_scales + slot, cache->key_scales + scale_index, BLOCK_SIZE * sizeof(float));
    memcpy(attention->value_scales + slot, cache->value_scales + scale_index, BLOCK_SIZE * sizeof(float));
  }
}

// Plans to fetch the chunk at `start` while the present chunk is multiplied.
INLINE void prefetch_chunk(Attention *attention, i64 start) {
  const KVCache *cache = attention->cache;
  const char *streams[NUM_STREAMS];
  for (int i = 0; i < CHUNK / BLOCK_SIZE; i++) {
    const i64 block = block_of(attention, start + i * BLOCK_SIZE);
    streams[2 * i] = block_keys(cache, block, attention->kv_head);
    streams[2 * i + 1] = block_values(cache, block, attention->kv_head);
    prefetch_l2(cache->key_scales + block_scales(cache, block, attention->kv_head));
    prefetch_l2(cache->value_scales + block_scales(cache, block, attention->kv_head));
  }

  // A step multiplies 4 * LANES codes of the keys or of the values.
  const i64 max_codes = 2 * round_up(attention->num_slots, 2 * BLOCK_SIZE) * cache->value_width;
  const i64 num_steps = ceil_div(attention->num_queries, MAX_TILE_QUERIES) * max_codes / (4 * LANES);
  attention->prefetcher = plan_prefetch(attention->lines, streams, value_head_bytes(cache), num_steps);
}

// Adds the CHUNK positions from `start` on to every query's softmax and totals.
static void attend_chunk(Attention *attention, i64 start, int has_tree) {
  attention->num_slots = min64(attention->end_slot - start, has_tree ? MAX_CHUNK_SLOTS : CHUNK);
  locate_chunk(attention, start);
  prefetch_chunk(attention, start + CHUNK);
  multiply_tiles(attention, /* by_values */ 0);

  for (i64 q = 0; q < attention->num_queries; q++) {
    const Query *query = &attention->softmaxes[q].query;
    const int sees_all = query->first_position <= start && query->position >= start + CHUNK - 1;
    if (sees_all && !has_tree && !attention->cap) {
      const float *products = attention->products + q * MAX_CHUNK_SLOTS;
      int16_t *codes = attention->weight_codes + q * MAX_CHUNK_SLOTS;
      weigh_positions(/* is_masked */ 0, attention, q, start, products, attention->key_scales, attention->value_scales,
                      codes);
    } else {
      weigh_slots(attention, q, start);
    }
  }

  multiply_tiles(attention, /* by_values */ 1);
}

// Cuts the span's buffers out of the thread's scratch memory.
INLINE void allocate_buffers(Attention *attention) {
  const i64 num_queries = attention->num_queries;
  const i64 width = attention->cache->value_width;
  const i64 float_bytes_per_query = (width + MAX_CHUNK_SLOTS) * sizeof(float);
  const i64 code_bytes_per_query = (width + MAX_CHUNK_SLOTS) * sizeof(int16_t);
  const i64 bytes_per_query = sizeof(Softmax) + float_bytes_per_query + code_bytes_per_query;
  const i64 list_bytes = line_list_bytes(value_head_bytes(attention->cache));

  attention->lines = scratch(SCRATCH_ITEM, list_bytes + num_queries * bytes_per_query);
  attention->softmaxes = (Softmax *)((char *)attention->lines + list_bytes);
  attention->totals = (float *)(attention->softmaxes + num_queries);
  attention->products = attention->totals + num_queries * width;
  attention->weight_codes = (int16_t *)(attention->products + num_queries * MAX_CHUNK_SLOTS);
  attention->query_codes = attention->weight_codes + num_queries * MAX_CHUNK_SLOTS;
  memset(attention->totals, 0, num_queries * width * sizeof(float));
}

INLINE void start_softmax(Attention *attention, const Span *span, i64 q) {
  const i64 head_size = attention->cache->head_size;
  const Query query = query_of(span, q);

  // The sum of a query's codes times a key's codes must fit in 32 bits.
  const int max_code = min64(INT16_MAX, INT32_MAX / MAX_INT16_CODE / head_size);
  int16_t codes[round_up(head_size, LANES)];
  const float query_scale = quantize_head(query.vector, head_size, max_code, codes);

  const i64 first_query = q - q % MAX_TILE_QUERIES;
  const i64 num_queries = tile_size(attention, first_query);
  int16_t *own_codes = attention->query_codes + first_query * head_size + 2 * (q - first_query);
  for (i64 d = 0; d < head_size; d += 2) memcpy(own_codes + d * num_queries, codes + d, 2 * sizeof(int16_t));

  // A sink is one more position, whose value is zero.
  Softmax *softmax = &attention->softmaxes[q];
  *softmax = (Softmax){.query = query, .score_scale = query_scale * score_scale(span->args) * LOG2_E};
  softmax->peak = query.sink * LOG2_E;
  softmax->mass[0][0] = query.sink > -INFINITY;
}

INLINE void write_result(const Attention *attention, i64 q) {
  const Softmax *softmax = &attention->softmaxes[q];
  const i64 head_size = attention->cache->head_size;
  const float *totals = attention->totals + q * attention->cache->value_width;
  const float inverse_mass = 1 / reduce_sum(softmax->mass);

  float *out = softmax->query.out;
  for (i64 d = 0; d < head_size; d += LANES) store_partial(out + d, load(totals + d) * inverse_mass, head_size - d);
  hadamard_transform(out, head_size);
}

// Returns the first slot that a tree mask hides from any of these rows.
INLINE i64 first_hidden_slot(const PagedBatch *batch, i64 first_row, i64 last_row) {
  i64 slot = INT64_MAX;
  for (i64 row = first_row; row <= last_row; row++) {
    const uint32_t tree_mask = batch->tree_masks[row];
    if (tree_mask) slot = min64(slot, row_slot(batch, row) - tree_mask_length(tree_mask));
  }
  return slot;
}

void attend_to_integers(const Span *span) {
  const AttentionArgs *args = span->args;
  const PagedBatch *batch = &args->batch;
  const i64 last_row = row_of(span, span->num_queries - 1);
  Attention attention = {
      .cache = &batch->cache,
      .block_table = block_table_of(span),
      .kv_head = span->kv_head,
      .first_slot = first_needed_slot(args, span->first_row, last_row),
      .end_slot = row_slot(batch, last_row) + 1,
      .num_queries = span->num_queries,
      .cap = args->cap * LOG2_E,
  };
  allocate_buffers(&attention);
  for (i64 q = 0; q < span->num_queries; q++) start_softmax(&attention, span, q);

  const i64 tree_start = first_hidden_slot(batch, span->first_row, last_row);
  for (i64 start = attention.first_slot / CHUNK * CHUNK; start < attention.end_slot; start += CHUNK) {
    attend_chunk(&attention, start, tree_start < start + CHUNK);
  }

  for (i64 q = 0; q < span->num_queries; q++) write_result(&attention, q);
}
