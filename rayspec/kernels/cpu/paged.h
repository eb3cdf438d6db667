// The paged KV cache, and where a pass's rows are in it. See `Layout` in interface.py.
//
// Keys are stored with the slot innermost and values with the dimension innermost, so both of attention's products
// vectorise across outputs and each sum runs in dimension or position order.
#pragma once
#include "pool.h"

#define BLOCK GROUP  // slots a block

typedef struct {
  float *qkv;    // [rows, heads + 2 * kv_heads, head_size]
  char *keys;    // [blocks, kv_heads, head_size, BLOCK]
  char *values;  // [blocks, kv_heads, BLOCK, value_width]
  const int32_t *positions, *skips, *table_starts, *tables;
  i64 storage, rows, heads, kv_heads, head_size, value_width;
} Paged;

INLINE float *head_of(const Paged *p, i64 row, i64 head) {
  return p->qkv + (row * (p->heads + 2 * p->kv_heads) + head) * p->head_size;
}
INLINE char *key_block(const Paged *p, i64 block, i64 kv_head) {
  return p->keys + (block * p->kv_heads + kv_head) * p->head_size * BLOCK * element_size(p->storage);
}
INLINE char *value_block(const Paged *p, i64 block, i64 kv_head) {
  return p->values + (block * p->kv_heads + kv_head) * BLOCK * p->value_width * element_size(p->storage);
}
INLINE i64 slot_of(const Paged *p, i64 row) { return p->positions[row] + __builtin_popcount(p->skips[row]); }
