// Reads memory once, as fast as the cores can: the least time in which a pass could see its weights.
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

// Each thread follows `streams` places at once, and fetches `ahead` lines in front of each.
uint64_t stream(const line *memory, int64_t lines, int64_t threads, int64_t streams, int64_t ahead) {
  uint64_t total = 0;
  const int64_t length = lines / threads / streams;
#pragma omp parallel for num_threads(threads) reduction(^ : total)
  for (int64_t thread = 0; thread < threads; thread++) {
    const uint64_t *own = (const uint64_t *)(memory + thread * streams * length);
    for (int64_t i = 0; i < length; i++)
      for (int64_t place = i; place < streams * length; place += length) {
        __builtin_prefetch(own + 8 * (place + ahead), 0, 2);
        total ^= own[8 * place];  // one word brings in its whole line
      }
  }
  return total;
}
