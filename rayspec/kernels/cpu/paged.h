// The paged KV cache, and where a pass's rows are in it. See `KVCache` and `AttentionMetadata` in interface.py.
//
// Keys are stored with the slot innermost, and values with the dimension innermost. For one head in one block:
//
//   keys:   dimension 0 of slots 0 to 15, dimension 1 of slots 0 to 15, ...
//   values: every dimension of slot 0, every dimension of slot 1, ...
//
// So both of attention's products vectorise across their outputs, and each sum runs in dimension or position order.
#pragma once
#include "pool.h"
#include "weight_types.h"

#define BLOCK_SIZE 16  // The slots in a block, as in rayspec.protocol.
#define BLOCK_VECTORS (BLOCK_SIZE / LANES)

typedef struct {
  char *keys;        // [num_blocks, num_kv_heads, head_size, BLOCK_SIZE]
  char *values;      // [num_blocks, num_kv_heads, BLOCK_SIZE, value_width]
  i64 key_stride;    // The bytes from one block's keys to the next block's keys.
  i64 value_stride;  // The bytes from one block's values to the next block's values.
  i64 type;          // TYPE_FLOAT16 or TYPE_FLOAT32.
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

INLINE char *block_keys(const KVCache *cache, i64 block, i64 kv_head) {
  const i64 head_bytes = cache->head_size * BLOCK_SIZE * element_bytes(cache->type);
  return cache->keys + block * cache->key_stride + kv_head * head_bytes;
}

INLINE char *block_values(const KVCache *cache, i64 block, i64 kv_head) {
  const i64 head_bytes = BLOCK_SIZE * cache->value_width * element_bytes(cache->type);
  return cache->values + block * cache->value_stride + kv_head * head_bytes;
}

// Returns one head of a row of qkv. The heads of the keys and of the values are counted after those of the queries.
INLINE float *qkv_head(const PagedBatch *batch, i64 row, i64 head) {
  return batch->qkv + (row * batch->heads_per_row + head) * batch->cache.head_size;
}

// Returns a row's slot in its sequence. A tree's node comes after the nodes of other branches that its mask hides.
INLINE i64 row_slot(const PagedBatch *batch, i64 row) {
  return batch->positions[row] + __builtin_popcount(batch->tree_masks[row]);
}
