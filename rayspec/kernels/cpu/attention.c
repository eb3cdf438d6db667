// Causal attention over the paged cache.
#include "paged.h"

#define QUERIES (LANES == 16 ? 12 : 6)  // that share one read of the cache
#define SUMS (2 * QUERIES)              // vectors that stay in registers
#define SPAN_QUERIES 48                 // of one sequence and KV head, in a work item
#define MOST_BLOCKS 4                   // scored side by side, so that few queries still fill the pipeline

typedef struct {
  Paged paged;
  float *out;  // [rows, heads, head_size]
  const float *sinks;
  i64 window, lowest;
  double scale, cap;  // see `Reach` in interface.py
} Attention;

typedef struct {
  Attention attention;
  const i64 *span_starts;
  i64 spans;
} Spans;

typedef struct {
  float *out;
  i64 earliest, position;  // it sees the positions from the one to the other
  uint32_t skips;
  float sink;  // minus infinity for none
} Query;

// Up to QUERIES queries of one sequence and KV head. Slots and positions count from the start of `table`.
typedef struct {
  const Cache *cache;
  const int32_t *table;
  i64 kv_head, length, stride;
  float scale, cap;
  int cold;  // the cache has yet to be fetched from memory
  Query query[QUERIES];
  float *vectors;  // [head_size, QUERIES]
  float *scores;   // [QUERIES, stride]
} Tile;

INLINE floats read_cache(int storage, const char *cache, i64 index) {
  return storage == FLOAT32 ? load(cache + 4 * index) : load_halves(cache + 2 * index);
}

INLINE void score(const int storage, const int queries, const Tile *t) {
  const Cache *c = t->cache;
  const int side = smaller(MOST_BLOCKS, larger(1, SUMS / queries / GROUP_VECTORS)), vectors = side * GROUP_VECTORS;
  const i64 last = (t->length - 1) / BLOCK, line = BLOCK * element_size(storage);
  const float scale = t->scale;
  for (i64 first = 0; first <= last; first += side) {
    const char *keys[MOST_BLOCKS], *later[MOST_BLOCKS], *values[MOST_BLOCKS];
    UNROLL for (int b = 0; b < side; b++) {
      keys[b] = key_block(c, t->table[smaller(first + b, last)], t->kv_head);
      later[b] = key_block(c, t->table[smaller(first + b + larger(side, 2), last)], t->kv_head);
      values[b] = value_block(c, t->table[smaller(first + b, last)], t->kv_head);
    }
    floats sums[QUERIES][MOST_BLOCKS * GROUP_VECTORS], key[MOST_BLOCKS * GROUP_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
    for (i64 d = 0; d < c->head_size; d++) {
      if (t->cold && d * line % 64 == 0)
        UNROLL for (int b = 0; b < side; b++)
          __builtin_prefetch(later[b] + d * line, 0, 2), __builtin_prefetch(values[b] + d * line, 0, 2);
      UNROLL for (int v = 0; v < vectors; v++)
        key[v] = read_cache(storage, keys[v / GROUP_VECTORS], d * BLOCK + v % GROUP_VECTORS * LANES);
      UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        sums[q][v] = accumulate(sums[q][v], splat(t->vectors[d * QUERIES + q]), key[v]);
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
      store(t->scores + q * t->stride + first * BLOCK + v * LANES, sums[q][v] * scale);
  }
}

// How far back from a row's own slot the first skipped one is.
INLINE int skipped_reach(uint32_t skips) { return skips ? 32 - __builtin_clz(skips) : 0; }

// Turns scores into unnormalised weights and returns their sum. Slots that the query cannot see get
// weight zero, and adding zero changes no bit.
//
// A tree's node has its ancestors' scores moved to their positions meanwhile, so that they are summed as in a chain.
static float soften(float *scores, const Query *query, i64 length, float cap) {
  const i64 slot = query->position + __builtin_popcount(query->skips), end = divide_up(length, GROUP) * GROUP;
  const int reach = skipped_reach(query->skips);
  for (i64 i = 0; cap && i < end; i += LANES) store(scores + i, capped(load(scores + i), cap));
  for (i64 back = reach, to = slot - reach; reach && back >= 0; back--)
    if (!back || !(query->skips >> (back - 1) & 1)) scores[to++] = scores[slot - back];
  for (i64 i = 0; i < query->earliest; i++) scores[i] = -INFINITY;
  for (i64 i = query->position + 1; i < end; i++) scores[i] = -INFINITY;
  floats peaks = splat(query->sink), sums[GROUP_VECTORS] = {0};
  for (i64 i = 0; i < end; i += LANES) peaks = maximum(load(scores + i), peaks);
  float peak = lane_maximum(peaks);
  for (i64 i = 0; i < end; i += GROUP)
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
      floats weights = exponential(load(scores + i + v * LANES) - peak);
      store(scores + i + v * LANES, weights);
      sums[v] += weights;
    }
  for (i64 back = 0, from = query->position; reach && back <= reach; back++)
    scores[slot - back] = back && query->skips >> (back - 1) & 1 ? 0 : scores[from--];
  return group_sum(sums) + (query->sink > -INFINITY ? exponential(splat(query->sink - peak))[0] : 0);
}

// Sums `vectors` vectors of each query's weighted values, from dimension `d` on.
INLINE void mix_values(const int storage, const int queries, const int vectors, const Tile *t, const float *totals, i64 d) {
  const Cache *c = t->cache;
  floats sums[QUERIES][4], value[4];
  UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
  for (i64 first = 0; first < t->length; first += BLOCK) {
    const char *values = value_block(c, t->table[first / BLOCK], t->kv_head);
    const char *next = value_block(c, t->table[smaller(first + BLOCK, t->length - 1) / BLOCK], t->kv_head);
    for (i64 slot = 0, slots = smaller(BLOCK, t->length - first); slot < slots; slot++) {
      __builtin_prefetch(next + (slot * c->value_width + d) * element_size(storage));
      UNROLL for (int v = 0; v < vectors; v++) value[v] = read_cache(storage, values, slot * c->value_width + d + v * LANES);
      UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        sums[q][v] = accumulate(sums[q][v], splat(t->scores[q * t->stride + first + slot]), value[v]);
    }
  }
  UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
    store_some(t->query[q].out + d + v * LANES, sums[q][v] / totals[q], c->head_size - d - v * LANES);
}

INLINE void attend(const int storage, const int queries, const Tile *t) {
  float totals[QUERIES];
  score(storage, queries, t);
  for (int q = 0; q < queries; q++) totals[q] = soften(t->scores + q * t->stride, &t->query[q], t->length, t->cap);
  i64 d = 0;
  for (; queries <= 3 && d + 4 * LANES <= t->cache->head_size; d += 4 * LANES) mix_values(storage, queries, 4, t, totals, d);
  for (; d < t->cache->head_size; d += 2 * LANES) mix_values(storage, queries, 2, t, totals, d);
}

#define TILE_OF(count) \
  case count: \
    if (count > QUERIES) break; \
    if (t->cache->storage == FLOAT32) attend(FLOAT32, smaller(count, QUERIES), t); \
    else attend(FLOAT16, smaller(count, QUERIES), t); \
    break;

static void attend_tile(const Tile *t, int queries) {
  switch (queries) {
    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
    TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12)
  }
}

INLINE i64 earliest(const Attention *a, i64 row) {
  i64 position = a->paged.positions[row];
  return smaller(position, larger(a->lowest, position + 1 - a->window));
}

static void attend_span(const void *context, i64 item) {
  const Spans *s = context;
  const Paged *p = &s->attention.paged;
  const i64 span = item % s->spans, first_row = s->span_starts[span], group = p->heads / p->cache.kv_heads;
  const i64 total = (s->span_starts[span + 1] - first_row) * group, tiles = divide_up(total, QUERIES);
  Tile t = {.cache = &p->cache, .kv_head = item / s->spans, .cap = s->attention.cap};
  t.scale = s->attention.scale ? (float)s->attention.scale : 1 / sqrtf(p->cache.head_size);
  for (i64 tile = 0; tile < tiles; tile++) {
    const i64 first = total * tile / tiles, queries = total * (tile + 1) / tiles - first;
    const i64 last_row = first_row + (first + queries - 1) / group;
    i64 start = INT64_MAX;  // of the first block that any query needs
    for (i64 row = first_row + first / group; row <= last_row; row++)
      start = smaller(start, smaller(earliest(&s->attention, row), slot_of(p, row) - skipped_reach(p->skips[row])));
    start -= start % BLOCK;
    t.table = p->tables + p->table_starts[first_row] + start / BLOCK;
    t.length = slot_of(p, last_row) + 1 - start;
    t.stride = ((divide_up(t.length, BLOCK) + MOST_BLOCKS - 1) | 1) * BLOCK;  // odd, to spread the queries over cache sets
    t.scores = scratch(FOR_ITEM, QUERIES * (t.stride + p->cache.head_size) * sizeof(float));
    t.vectors = t.scores + QUERIES * t.stride;
    t.cold = !tile;
    for (int q = 0; q < queries; q++) {
      const i64 row = first_row + (first + q) / group, head = t.kv_head * group + (first + q) % group;
      const float *vector = head_of(p, row, head);
      for (i64 d = 0; d < p->cache.head_size; d++) t.vectors[d * QUERIES + q] = vector[d];
      t.query[q] = (Query){s->attention.out + (row * p->heads + head) * p->cache.head_size,
                           earliest(&s->attention, row) - start, p->positions[row] - start, p->skips[row],
                           s->attention.sinks ? s->attention.sinks[head] : -INFINITY};
    }
    attend_tile(&t, queries);
  }
}

void attention(const Attention *a) {
  const Paged *p = &a->paged;
  i64 *starts = scratch(FOR_OPERATION, (p->rows + 1) * sizeof(i64)), spans = 0, context = 0;
  const i64 span_rows = divide_up(SPAN_QUERIES * p->cache.kv_heads, p->heads);
  for (i64 row = 0; row < p->rows; row++) {
    if (!row || p->table_starts[row] != p->table_starts[row - 1] || row - starts[spans - 1] == span_rows)
      starts[spans++] = row;
    context += p->positions[row] + 1;
  }
  starts[spans] = p->rows;
  parallel(attend_span, &(Spans){*a, starts, spans}, spans * p->cache.kv_heads, 4 * context * p->heads * p->cache.head_size);
}
EXPORT_KERNEL(attention, Attention);
