// Writes the KV cache: new keys and values, after the rotary embedding, and those of a tree's accepted path.
#include "paged.h"

typedef struct {
  Paged paged;
  const float *rotations;  // [positions, rotated]: cosines, then sines
  i64 rotated;
} Rope;

INLINE void rotate(float *head, const float *rotation, i64 half) {
  for (i64 i = 0; i < half; i += LANES) {
    floats a = load_some(head + i, half - i, 0), b = load_some(head + half + i, half - i, 0);
    floats cosine = load_some(rotation + i, half - i, 0), sine = load_some(rotation + half + i, half - i, 0);
    store_some(head + i, a * cosine - b * sine, half - i);
    store_some(head + half + i, b * cosine + a * sine, half - i);
  }
}

INLINE void write_cache(int storage, char *cache, i64 first, i64 stride, const float *from, i64 count) {
  i64 i = 0;
  for (; storage == FLOAT16 && i + LANES <= count; i += LANES) {
    uint16_t narrowed[LANES], *to = (uint16_t *)cache + first + i * stride;
    store_halves(stride == 1 ? to : narrowed, load(from + i));
    if (stride > 1) UNROLL for (int lane = 0; lane < LANES; lane++) to[lane * stride] = narrowed[lane];
  }
  for (; i < count; i++)
    if (storage == FLOAT32) ((float *)cache)[first + i * stride] = from[i];
    else ((uint16_t *)cache)[first + i * stride] = to_half(from[i]);
}

// An item is a KV head, not a row: neighbouring rows write to the same cache lines.
static void rope_head(const void *context, i64 kv_head) {
  const Rope *a = context;
  const Paged *p = &a->paged;
  i64 group = p->heads / p->cache.kv_heads, size = p->cache.head_size;
  for (i64 row = 0; row < p->rows; row++) {
    i64 slot = slot_of(p, row) % BLOCK, block = p->tables[p->table_starts[row] + slot_of(p, row) / BLOCK];
    const float *rotation = a->rotations + p->positions[row] * a->rotated;
    for (i64 i = 0; i < group; i++) rotate(head_of(p, row, kv_head * group + i), rotation, a->rotated / 2);
    if (p->row_heads == p->heads) continue;
    float *key = head_of(p, row, p->heads + kv_head);
    rotate(key, rotation, a->rotated / 2);
    write_cache(p->cache.storage, key_block(&p->cache, block, kv_head), slot, BLOCK, key, size);
    write_cache(p->cache.storage, value_block(&p->cache, block, kv_head), slot * p->cache.value_width, 1,
                key + p->cache.kv_heads * size, size);
  }
}

void rope_and_store(const Rope *a) {
  const Paged *p = &a->paged;
  parallel(rope_head, a, p->cache.kv_heads, p->rows * p->cache.kv_heads * p->cache.head_size * 32);
}
EXPORT_KERNEL(rope_and_store, Rope);

typedef struct {
  Cache cache;                        // with the blocks of all layers
  const i64 *sources, *destinations;  // slots of a layer; no source is an earlier destination
  i64 count, layers, blocks;
} Moves;

static void move_in_layer(const void *context, i64 layer) {
  const Moves *a = context;
  const Cache *c = &a->cache;
  const i64 size = element_size(c->storage), width = c->value_width * size, first = layer * a->blocks * BLOCK;
  for (i64 head = 0; head < c->kv_heads; head++)
    for (i64 move = 0; move < a->count; move++) {
      const i64 from = first + a->sources[move], to = first + a->destinations[move];
      const char *old_key = key_block(c, from / BLOCK, head) + from % BLOCK * size;
      char *key = key_block(c, to / BLOCK, head) + to % BLOCK * size;
      for (i64 d = 0; d < c->head_size; d++)
        if (size == 2) ((uint16_t *)key)[d * BLOCK] = ((const uint16_t *)old_key)[d * BLOCK];
        else ((uint32_t *)key)[d * BLOCK] = ((const uint32_t *)old_key)[d * BLOCK];
      const char *old_value = value_block(c, from / BLOCK, head) + from % BLOCK * width;
      memcpy(value_block(c, to / BLOCK, head) + to % BLOCK * width, old_value, width);
    }
}

void move_slots(const Moves *a) {
  parallel(move_in_layer, a, a->layers, 32 * a->count * a->layers * a->cache.kv_heads * a->cache.head_size);
}
EXPORT_KERNEL(move_slots, Moves);
