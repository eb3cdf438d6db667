// Multiplies stretches with vector instructions: vdpbf16ps, or fused multiply-adds.
#include "sweep.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#define NO_SUBNORMALS 0x8040  // in MXCSR: such inputs and results are zero
#endif

#define STAGED 4  // stretches, or twice as many if they stay in pairs
#define EACH_SUM UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < 2; v++)

// A lone tile reads weights of the usual storage straight into registers. Several tiles share staged ones.
typedef struct {
  Reader reader;
  Prefetcher ahead;
  const floats *staged;  // in pairs, or else widened
} Source;

INLINE floats read_vector(Reader *reader, const halves *packed, int unit, int vector) {
  if (USUAL_STORAGE == UNPACKED) return (floats)packed[vector];
  halves weights = unpack(packed, vector, (halves){0} + reader->window);
  const uint32_t place = reader->place + (4 * unit + vector) * PANEL;
  for (; __builtin_expect(reader->exception->place < place + PANEL, 0); reader->exception++) {
    halves mended = weights;
    __asm__("" : "+m"(mended));  // so that only this rare path goes through memory
    ((uint16_t *)&mended)[reader->exception->place - place] = reader->exception->bits;
    __asm__("" : "+m"(mended));
    weights = mended;
  }
  return (floats)weights;
}

// Goes on with each row's chains through these units of a stretch. Returns the inputs that follow theirs.
INLINE const float *extend(const int rounds, const int lone, const int rows, int unit, int end, Source *source,
                           const float *x, floats chains[][2]) {
  Reader *reader = &source->reader;
  ROLL for (; unit < end; unit++) {
    const char *packed = reader->next + unit_offset(USUAL_STORAGE, reader->plane_bytes, unit);
    if (lone) prefetch_unit(packed + STRETCHES_AHEAD * share_bytes(USUAL_STORAGE), USUAL_STORAGE);
    else keep_pace(&source->ahead, 1);
    UNROLL for (int vector = 0; vector < 4; vector += 1 + in_pairs(rounds), x += rows) {
      const floats weights = lone ? read_vector(reader, (const halves *)packed, unit, vector) : *source->staged++;
      floats low = weights, high;
      if (!lone) high = *source->staged++;
      else if (in_pairs(rounds)) high = read_vector(reader, (const halves *)packed, unit, vector + 1);
      else widen(BFLOAT16, (const char *)&weights, &low, &high);
      UNROLL for (int row = 0; row < rows; row++) {
#if WITH_DOT
        if (rounds) {
          const __m512bh pair = (__m512bh)_mm512_set1_epi32(((const int32_t *)x)[row]);
          chains[row][0] = _mm512_dpbf16_ps(chains[row][0], pair, (__m512bh)low);
          chains[row][1] = _mm512_dpbf16_ps(chains[row][1], pair, (__m512bh)high);
          continue;
        }
#endif
        chains[row][0] = accumulate(chains[row][0], splat(x[row]), low);
        chains[row][1] = accumulate(chains[row][1], splat(x[row]), high);
      }
    }
  }
  return x;
}

// Adds the products of `count` stretches to a tile's sums.
INLINE void add_stretches(const int rounds, const int lone, const int rows, i64 count, Source *source, const float *x,
                          floats sums[][2]) {
  floats chains[TILE_ROWS][2], first_half[TILE_ROWS][2];
  if (!rounds) EACH_SUM chains[row][v] = sums[row][v];
  for (; count; count--) {
    if (!rounds) x = extend(0, lone, rows, 0, UNITS, source, x, chains);
    else ROLL for (int unit = 0; unit < UNITS; unit += UNITS / 2) {
      EACH_SUM chains[row][v] = splat(0);
      x = extend(1, lone, rows, unit, unit + UNITS / 2, source, x, chains);
      if (unit) EACH_SUM sums[row][v] += first_half[row][v] + chains[row][v];
      else EACH_SUM first_half[row][v] = chains[row][v];
      __asm__("" : : "r"(first_half) : "memory");  // only the chains have room in the registers
    }
    if (lone) source->reader.next += share_bytes(USUAL_STORAGE), source->reader.place += STRETCH_WEIGHTS;
  }
  if (!rounds) EACH_SUM sums[row][v] = chains[row][v];
}

#if WITH_DOT
// Adds the products of `count` staged stretches to a tile's sums. Both chains and the sums all stay in registers.
INLINE void add_dots(const int rows, i64 count, Source *source, const int32_t *x, floats sums[][2]) {
  floats totals[DOT_ROWS][2], chains[2][DOT_ROWS][2];
  EACH_SUM totals[row][v] = sums[row][v];
  for (const floats *staged = source->staged; count; count--, staged += 4 * UNITS, x += 2 * UNITS * rows) {
    keep_pace(&source->ahead, UNITS);
    EACH_SUM chains[0][row][v] = chains[1][row][v] = splat(0);
    UNROLL for (int step = 0; step < 2 * UNITS; step++) {
      const int half = step % 2, word = half * UNITS + step / 2;  // the chains take turns, to hide the latency
      floats low = staged[2 * word], high = staged[2 * word + 1];
      __asm__ volatile("" : "+v"(low), "+v"(high));  // this and the next keep the compiler to the order written here
      UNROLL for (int row = 0; row < rows; row++) {
        const __m512bh pair = (__m512bh)_mm512_set1_epi32(x[word * rows + row]);
        chains[half][row][0] = _mm512_dpbf16_ps(chains[half][row][0], pair, (__m512bh)low);
        chains[half][row][1] = _mm512_dpbf16_ps(chains[half][row][1], pair, (__m512bh)high);
        __asm__ volatile("" : "+v"(chains[half][row][0]), "+v"(chains[half][row][1]));
      }
    }
    EACH_SUM totals[row][v] += chains[0][row][v] + chains[1][row][v];
  }
  EACH_SUM sums[row][v] = totals[row][v];
}

static void staged_bfloat16(i64 rows, i64 count, Source *source, const float *x, floats sums[][2]) {
  Source own = *source;  // so that it stays in registers
  const int32_t *pairs = (const int32_t *)x;
  if (rows == 1) add_dots(1, count, &own, pairs, sums);
  else if (rows == 2) add_dots(2, count, &own, pairs, sums);
  else if (rows == 3) add_dots(3, count, &own, pairs, sums);
  else add_dots(DOT_ROWS, count, &own, pairs, sums);
  source->ahead = own.ahead;
}
#endif

#define TILE_OF(n) \
  case n: \
    if (n <= TILE_ROWS) add_stretches(rounds, lone, smaller(n, TILE_ROWS), count, &own, x, sums); \
    break;

#define TILE_KERNEL(name, is_rounded, is_lone) \
  static void name(i64 rows, i64 count, Source *source, const float *x, floats sums[][2]) { \
    const int rounds = is_rounded, lone = is_lone; \
    Source own = *source; /* so that it stays in registers */ \
    if (!(rounds && WITH_AMX)) switch (rows) { \
        TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6) \
        TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12) \
      } \
    source->ahead.unit = own.ahead.unit, source->ahead.credit = own.ahead.credit; \
  }

TILE_KERNEL(staged_float32, 0, 0)
TILE_KERNEL(lone_float32, 0, 1)
TILE_KERNEL(lone_bfloat16, 1, 1)
#if !WITH_DOT
TILE_KERNEL(staged_bfloat16, 1, 0)
#endif

static __attribute__((noinline)) void add_sweep(const Sweep *s, i64 panel, floats sums[][2]) {
  const Weight *weight = &s->linear.weight;
  const i64 block = s->tiles == 1 ? 1 : STAGED << in_pairs(weight->rounded);
  floats staged[STAGED * 8 * UNITS], narrow[4 * UNITS];
  Source source = {reader_at(weight, panel, s->first), .staged = staged};
  source.ahead = prefetcher_for(s, &source.reader, block);
  if (s->tiles == 1 && weight->storage == USUAL_STORAGE) {
    const float *x = (const float *)(s->x + s->first * s->linear.rows * s->row_bytes);
    return (weight->rounded ? lone_bfloat16 : lone_float32)(s->linear.rows, s->end - s->first, &source, x, sums);
  }
  for (i64 first = s->first; first < s->end; first += block) {
    const i64 count = smaller(block, s->end - first);
    for (floats *to = staged, *end = to + count * (in_pairs(weight->rounded) ? 4 : 8) * UNITS; to < end;) {
      stage(&source.reader, (uint16_t *)(in_pairs(weight->rounded) ? to : narrow));
      if (in_pairs(weight->rounded)) to += 4 * UNITS;
      else UNROLL for (int v = 0; v < 4 * UNITS; v++, to += 2) widen(BFLOAT16, (const char *)&narrow[v], to, to + 1);
    }
    for (i64 tile = 0, row = 0, rows; tile < s->tiles; tile++, row += rows) {
      rows = tile_start(s, tile + 1) - row;
      const float *x = (const float *)(s->x + (row * s->stretches + first * rows) * s->row_bytes);
      (weight->rounded ? staged_bfloat16 : staged_float32)(rows, count, &source, x, sums + row);
    }
  }
}

void sweep_with_vectors(const Sweep *s, i64 panel, floats sums[][2]) {
#ifdef NO_SUBNORMALS
  const unsigned modes = _mm_getcsr();
  if (s->linear.weight.rounded) _mm_setcsr(modes | NO_SUBNORMALS);
#endif
  add_sweep(s, panel, sums);
#ifdef NO_SUBNORMALS
  _mm_setcsr(modes);
#endif
}
