// The paged KV cache, and where a pass's rows are in it. See `Layout` in interface.py.
//
// Keys are stored with the slot innermost and values with the dimension innermost, so both of attention's products
// vectorise across outputs and each sum runs in dimension or position order.
#pragma once
#include "pool.h"

#define BLOCK GROUP  // slots a block

typedef struct {
  char *keys;                     // [blocks, kv_heads, head_size, BLOCK]
  char *values;                   // [blocks, kv_heads, BLOCK, value_width]
  i64 key_stride, value_stride;   // bytes from one block to the next
  i64 storage, kv_heads, head_size, value_width;
} Cache;

typedef struct {
  Cache cache;
  float *qkv;  // [rows, row_heads, head_size]: queries, and unless the cache is borrowed, keys and values
  const int32_t *positions, *skips, *table_starts, *tables;
  i64 rows, heads, row_heads;
} Paged;

INLINE char *key_block(const Cache *c, i64 block, i64 kv_head) {
  return c->keys + block * c->key_stride + kv_head * c->head_size * BLOCK * element_size(c->storage);
}
INLINE char *value_block(const Cache *c, i64 block, i64 kv_head) {
  return c->values + block * c->value_stride + kv_head * BLOCK * c->value_width * element_size(c->storage);
}
INLINE float *head_of(const Paged *p, i64 row, i64 head) {
  return p->qkv + (row * p->row_heads + head) * p->cache.head_size;
}
INLINE i64 slot_of(const Paged *p, i64 row) { return p->positions[row] + __builtin_popcount(p->skips[row]); }
