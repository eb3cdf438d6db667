// Writes to the KV cache. One kernel stores new keys and values, and the other moves those of a tree's accepted path.
#include "head_quantization.h"
#include "paged.h"

// ---- The rotary embedding, and new keys and values ----

typedef struct {
  PagedBatch batch;
  const float *rotations;  // [positions, rotary_dim]. Each position has its cosines, and then its sines.
  i64 rotary_dim;
} RopeArgs;

// Rotates each dimension i below `half` together with dimension half + i.
INLINE void rotate_head(float *head, const float *rotation, i64 half) {
  for (i64 i = 0; i < half; i += LANES) {
    const i64 remaining = half - i;
    const vec_f32 first = load_partial(head + i, remaining, 0);
    const vec_f32 second = load_partial(head + half + i, remaining, 0);
    const vec_f32 cosine = load_partial(rotation + i, remaining, 0);
    const vec_f32 sine = load_partial(rotation + half + i, remaining, 0);
    store_partial(head + i, first * cosine - second * sine, remaining);
    store_partial(head + half + i, second * cosine + first * sine, remaining);
  }
}

// Converts `count` floats to the cache's type, and writes them to the elements first, first + stride, and so on.
INLINE void write_floats(i64 element_bytes, char *head, i64 first, i64 stride, const float *source, i64 count) {
  if (element_bytes == 4) {
    for (i64 i = 0; i < count; i++) ((float *)head)[first + i * stride] = source[i];
    return;
  }

  uint16_t *destination = (uint16_t *)head + first;
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) {
    if (stride == 1) {
      store_f16(destination + i, load(source + i));
    } else {
      uint16_t narrowed[LANES];
      store_f16(narrowed, load(source + i));
      UNROLL for (int lane = 0; lane < LANES; lane++) destination[(i + lane) * stride] = narrowed[lane];
    }
  }
  for (; i < count; i++) destination[i * stride] = to_f16(source[i]);
}

// Does what `write_floats` does for a cache of integers, and returns the integers' scale.
INLINE float write_integers(i64 element_bytes, char *head, i64 first, i64 stride, const float *source, i64 count) {
  int16_t codes[round_up(count, LANES)];
  const float scale = quantize_head(source, count, element_bytes == 1 ? MAX_INT8_CODE : MAX_INT16_CODE, codes);
  if (element_bytes == 1) {
    for (i64 i = 0; i < count; i++) ((int8_t *)head)[first + i * stride] = codes[i];
  } else {
    for (i64 i = 0; i < count; i++) ((int16_t *)head)[first + i * stride] = codes[i];
  }
  return scale;
}

// Writes one head's key and value to a slot of a block. For a cache of integers, they are first transformed in place.
INLINE void store_slot(const KVCache *cache, i64 block, i64 kv_head, i64 slot, float *key, float *value) {
  const i64 size = cache->element_bytes;
  const i64 head_size = cache->head_size;
  char *keys = block_keys(cache, block, kv_head);
  char *values = block_values(cache, block, kv_head);
  if (!is_quantized(cache)) {
    write_floats(size, keys, slot, BLOCK_SIZE, key, head_size);
    write_floats(size, values, slot * cache->value_width, 1, value, head_size);
    return;
  }

  hadamard_transform(key, head_size);
  hadamard_transform(value, head_size);
  const i64 scale_index = block_scales(cache, block, kv_head) + slot;
  const float key_scale = write_integers(size, keys, slot, BLOCK_SIZE, key, head_size);
  const float value_scale = write_integers(size, values, slot * cache->value_width, 1, value, head_size);

  // Attention rounds a value's scale into a code, which would lose a NaN. A key's NaN reaches the result.
  cache->key_scales[scale_index] = isnan(value_scale) ? NAN : key_scale;
  cache->value_scales[scale_index] = value_scale;
}

// A work item is a KV head and not a row, because neighbouring rows write to the same cache lines.
static void rope_and_store_head(const void *context, i64 kv_head) {
  const RopeArgs *args = context;
  const PagedBatch *batch = &args->batch;
  const KVCache *cache = &batch->cache;
  const i64 group_size = batch->num_heads / cache->num_kv_heads;
  const i64 head_size = cache->head_size;
  const i64 half = args->rotary_dim / 2;
  const int is_borrowed = batch->heads_per_row == batch->num_heads;

  for (i64 row = 0; row < batch->num_rows; row++) {
    const float *rotation = args->rotations + batch->positions[row] * args->rotary_dim;
    for (i64 i = 0; i < group_size; i++) {
      float *query = qkv_head(batch, row, kv_head * group_size + i);
      rotate_head(query, rotation, half);
      if (is_quantized(cache)) hadamard_transform(query, head_size);
    }
    if (is_borrowed) continue;

    float *key = qkv_head(batch, row, batch->num_heads + kv_head);
    float *value = key + cache->num_kv_heads * head_size;
    rotate_head(key, rotation, half);

    const i64 slot = row_slot(batch, row);
    const i64 block = batch->block_tables[batch->table_starts[row] + slot / BLOCK_SIZE];
    store_slot(cache, block, kv_head, slot % BLOCK_SIZE, key, value);
  }
}

void rope_and_store(const RopeArgs *args) {
  const KVCache *cache = &args->batch.cache;
  const i64 work = args->batch.num_rows * cache->num_kv_heads * cache->head_size * 32;
  parallel_for(rope_and_store_head, args, cache->num_kv_heads, work);
}
EXPORT_KERNEL(rope_and_store, RopeArgs);

// ---- Moving slots ----

typedef struct {
  KVCache cache;            // The blocks of all the layers, one layer after another.
  const i64 *sources;       // [num_moves]. These are slots within a layer. No source is an earlier destination.
  const i64 *destinations;  // [num_moves]
  i64 num_moves;
  i64 num_layers;
  i64 blocks_per_layer;
} MoveSlotsArgs;

INLINE void move_slot(const KVCache *cache, i64 kv_head, i64 source, i64 destination) {
  const i64 size = cache->element_bytes;
  const char *old_key = block_keys(cache, source / BLOCK_SIZE, kv_head) + source % BLOCK_SIZE * size;
  char *new_key = block_keys(cache, destination / BLOCK_SIZE, kv_head) + destination % BLOCK_SIZE * size;
  for (i64 d = 0; d < cache->head_size; d++) {
    if (size == 1) new_key[d * BLOCK_SIZE] = old_key[d * BLOCK_SIZE];
    else if (size == 2) ((uint16_t *)new_key)[d * BLOCK_SIZE] = ((const uint16_t *)old_key)[d * BLOCK_SIZE];
    else ((uint32_t *)new_key)[d * BLOCK_SIZE] = ((const uint32_t *)old_key)[d * BLOCK_SIZE];
  }

  const i64 value_bytes = cache->value_width * size;
  const char *old_value = block_values(cache, source / BLOCK_SIZE, kv_head) + source % BLOCK_SIZE * value_bytes;
  char *new_value = block_values(cache, destination / BLOCK_SIZE, kv_head) + destination % BLOCK_SIZE * value_bytes;
  memcpy(new_value, old_value, value_bytes);

  if (is_quantized(cache)) {
    const i64 old_index = block_scales(cache, source / BLOCK_SIZE, kv_head) + source % BLOCK_SIZE;
    const i64 new_index = block_scales(cache, destination / BLOCK_SIZE, kv_head) + destination % BLOCK_SIZE;
    cache->key_scales[new_index] = cache->key_scales[old_index];
    cache->value_scales[new_index] = cache->value_scales[old_index];
  }
}

static void move_slots_in_layer(const void *context, i64 layer) {
  const MoveSlotsArgs *args = context;
  const i64 first_slot = layer * args->blocks_per_layer * BLOCK_SIZE;
  for (i64 kv_head = 0; kv_head < args->cache.num_kv_heads; kv_head++) {
    for (i64 move = 0; move < args->num_moves; move++) {
      move_slot(&args->cache, kv_head, first_slot + args->sources[move], first_slot + args->destinations[move]);
    }
  }
}

void move_slots(const MoveSlotsArgs *args) {
  const i64 work = 32 * args->num_moves * args->num_layers * args->cache.num_kv_heads * args->cache.head_size;
  parallel_for(move_slots_in_layer, args, args->num_layers, work);
}
EXPORT_KERNEL(move_slots, MoveSlotsArgs);
