// The paged KV cache, and where a pass's rows are in it. See kv_cache.py, and `AttentionMetadata` in
// interface.py.
//
// Keys are stored with the slot innermost, and values with the dimension innermost. For one head in one block:
//
//   keys:   dimension 0 of slots 0 to 15, dimension 1 of slots 0 to 15, ...
//   values: every dimension of slot 0, every dimension of slot 1, ...
//
// So both of attention's products vectorise across their outputs, and each sum runs in dimension or position order.
#pragma once
#include "pool.h"

#define BLOCK_SIZE 16  // The slots in a block, as in rayspec.protocol.
#define BLOCK_VECTORS (BLOCK_SIZE / LANES)

typedef struct {
  char *keys;           // [num_blocks, num_kv_heads, head_size, BLOCK_SIZE]
  char *values;         // [num_blocks, num_kv_heads, BLOCK_SIZE, value_width]
  float *key_scales;    // [num_blocks, num_kv_heads, BLOCK_SIZE]. A cache of floats has null.
  float *value_scales;  // [num_blocks, num_kv_heads, BLOCK_SIZE]. A cache of floats has null.
  i64 key_stride;       // The bytes from one block's keys to the next block's keys.
  i64 value_stride;     // The bytes from one block's values to the next block's values.
  i64 element_bytes;    // A float has 2 or 4 bytes, and an integer has 1 or 2.
  i64 num_kv_heads;
  i64 head_size;
  i64 value_width;  // The head size, with padding.
} KVCache;

// The rows of one pass, and the cache that they use.
typedef struct {
  KVCache cache;
  float *qkv;  // [num_rows, heads_per_row, head_size]: queries, and then keys and values unless the cache is borrowed.
  const int32_t *positions;
  const int32_t *tree_masks;
  const int32_t *table_starts;
  const int32_t *block_tables;
  i64 num_rows;
  i64 num_heads;
  i64 heads_per_row;
} PagedBatch;

INLINE int is_quantized(const KVCache *cache) { return cache->key_scales != NULL; }

// These are the bytes of one head in one block.
INLINE i64 key_head_bytes(const KVCache *cache) { return cache->head_size * BLOCK_SIZE * cache->element_bytes; }
INLINE i64 value_head_bytes(const KVCache *cache) { return BLOCK_SIZE * cache->value_width * cache->element_bytes; }

INLINE char *block_keys(const KVCache *cache, i64 block, i64 kv_head) {
  return cache->keys + block * cache->key_stride + kv_head * key_head_bytes(cache);
}

INLINE char *block_values(const KVCache *cache, i64 block, i64 kv_head) {
  return cache->values + block * cache->value_stride + kv_head * value_head_bytes(cache);
}

// Returns where the scales of one head in one block start, in `key_scales` and in `value_scales`.
INLINE i64 block_scales(const KVCache *cache, i64 block, i64 kv_head) {
  return (block * cache->num_kv_heads + kv_head) * BLOCK_SIZE;
}

// Returns one head of a row of qkv. The heads of the keys and of the values are counted after those of the queries.
INLINE float *qkv_head(const PagedBatch *batch, i64 row, i64 head) {
  return batch->qkv + (row * batch->heads_per_row + head) * batch->cache.head_size;
}

// Returns a row's slot in its sequence. A tree's node comes after the nodes of other branches that its mask hides.
INLINE i64 row_slot(const PagedBatch *batch, i64 row) {
  return batch->positions[row] + __builtin_popcount(batch->tree_masks[row]);
}
