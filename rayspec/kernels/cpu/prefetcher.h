// Fetches the parts of the KV cache that attention will read next, while attention computes.
//
// Two things decide the bandwidth. Memory is fastest when it is read as several streams at once, so the prefetcher
// takes a line from each stream in turn. A core can wait for only a few lines, so the lines are spread evenly over the
// steps of the loops that compute.
#pragma once
#include "vector.h"

#define NUM_STREAMS 8

// A cursor counts the lines in fixed point, with this many bits of fraction.
#define CURSOR_FRACTION_BITS 16

// A loop works on a copy of its prefetcher, which then stays in registers.
typedef struct {
  const char **lines;
  i64 cursor;
  i64 lines_per_step;  // This is in fixed point too.
} Prefetcher;

// Returns the bytes of the list of lines, for streams of this length.
INLINE i64 line_list_bytes(i64 stream_bytes) {
  return ceil_div(stream_bytes, CACHE_LINE) * NUM_STREAMS * sizeof(char *);
}

// Plans to fetch the streams within `num_steps` calls of `prefetch_step`. There must be no more calls than that. With
// fewer steps than lines, some lines are skipped, and are left to the CPU's own prefetcher.
INLINE Prefetcher plan_prefetch(const char **lines, const char *const streams[NUM_STREAMS], i64 stream_bytes,
                                i64 num_steps) {
  typedef i64 addresses __attribute__((vector_size(VECTOR_BYTES), aligned(8)));
  const int num_vectors = NUM_STREAMS * sizeof(char *) / VECTOR_BYTES;

  i64 num_lines = 0;
  for (i64 offset = 0; offset < stream_bytes; offset += CACHE_LINE) {
    UNROLL for (int v = 0; v < num_vectors; v++) {
      ((addresses *)(lines + num_lines))[v] = ((const addresses *)streams)[v] + offset;
    }
    num_lines += NUM_STREAMS;
  }
  return (Prefetcher){.lines = lines, .lines_per_step = (num_lines << CURSOR_FRACTION_BITS) / num_steps};
}

INLINE void prefetch_step(Prefetcher *prefetcher) {
  prefetch_l2(prefetcher->lines[prefetcher->cursor >> CURSOR_FRACTION_BITS]);
  prefetcher->cursor += prefetcher->lines_per_step;
}
