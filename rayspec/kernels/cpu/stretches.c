// Stores a bfloat16 weight in stretches, and reads its rows back out.
#include "stretches.h"

#define WINDOW 16   // exponents
#define SAMPLED 61  // one weight in this many chooses its panel's window

int packing_pays(void) { return USUAL_STORAGE == PACKED; }
i64 stretch_panel_bytes(int storage, i64 inputs) { return stretches_of(inputs) * share_bytes(storage); }

typedef struct {
  const uint16_t *matrix;  // [outputs, inputs]
  Header *headers;
  i64 outputs, inputs;
} Survey;

// Sets all the bits of the lanes whose weights are exceptions.
INLINE halves outside(halves bits, uint16_t window) { return (halves)((((bits & 0x7fff) - window) & 0xf800) != 0); }

static void survey_panel(const void *context, i64 panel) {
  const Survey *a = context;
  const uint16_t *from = a->matrix + panel * PANEL * a->inputs;
  const i64 size = smaller(PANEL, a->outputs - panel * PANEL) * a->inputs;
  i64 counts[256] = {0}, best = 0, most = 0, inside = 0, exceptions = 0, i = 0;
  for (i64 k = 0; k < size; k += size < 64 * SAMPLED ? 1 : SAMPLED) counts[from[k] >> 7 & 0xff]++;
  for (int top = 0; top < 255; top++) {  // the window leaves out infinities and NaNs, so padding is always finite
    inside += counts[top] - (top >= WINDOW ? counts[top - WINDOW] : 0);
    if (inside > most) most = inside, best = larger(0, top + 1 - WINDOW);
  }
  const uint16_t window = best << 7;
  while (i + 2 * LANES <= size) {
    halves found = {0};
    for (int n = 0; n < 1024 && i + 2 * LANES <= size; n++, i += 2 * LANES) found -= outside((halves)load(from + i), window);
    for (int lane = 0; lane < 2 * LANES; lane++) exceptions += found[lane];
  }
  for (; i < size; i++) exceptions += outside((halves){from[i]}, window)[0] != 0;
  a->headers[panel] = (Header){exceptions + 1, window};
}

// Chooses each panel's window. In place of its first exception, it leaves the length of its list.
void survey(const Survey *a) { parallel(survey_panel, a, divide_up(a->outputs, PANEL), a->outputs * a->inputs); }
EXPORT_KERNEL(survey, Survey);

typedef struct {
  Weight weight;
  const uint16_t *matrix;
} Store;

// Copies one stretch out of the matrix. Inputs and columns beyond its edges get `padding`.
INLINE void gather(const int rounded, const Store *a, i64 panel, i64 stretch, uint16_t padding, uint16_t *to) {
  const i64 inputs = a->weight.inputs, count = smaller(STRETCH, inputs - stretch * STRETCH);
  const i64 columns = smaller(PANEL, a->weight.outputs - panel * PANEL);
  const uint16_t *from = a->matrix + panel * PANEL * inputs + stretch * STRETCH;
  if (count < STRETCH || columns < PANEL) {
    for (int column = 0; column < PANEL; column++)
      for (int k = 0; k < STRETCH; k++)
        to[place_in_stretch(rounded, k, column)] = column < columns && k < count ? from[column * inputs + k] : padding;
    return;
  }
  for (int column = 0; column < PANEL; column++) {
    __builtin_prefetch(from + column * inputs + 2 * STRETCH, 0, 2);
    _Pragma("GCC unroll 32") for (int k = 0; k < STRETCH; k++)
      to[place_in_stretch(rounded, k, column)] = from[column * inputs + k];
  }
}

static Exception *list_exceptions(const uint16_t *weights, uint32_t place, uint16_t window, Exception *list) {
  for (int first = 0; first < STRETCH_WEIGHTS; first += 2 * LANES) {
    const halves found = outside(*(const halves *)(weights + first), window);
    for (int lane = 0; any((ints)found) && lane < 2 * LANES; lane++)
      if (found[lane]) *list++ = (Exception){place + first + lane, weights[first + lane]};
  }
  return list;
}

// The inverse of `stage`.
INLINE void pack_unit(const halves from[4], uint16_t window, halves to[3]) {
  const halves last = from[3] - window;
  const halves spare[3] = {last << 11, last << 7, (last << 3 & 0x3800) | (last >> 1 & 0x4000)};
  UNROLL for (int v = 0; v < 3; v++) to[v] = ((from[v] - window) & OWN_BITS) | (spare[v] & SPARE_BITS);
}

static void store_panel(const void *context, i64 panel) {
  const Store *a = context;
  const Weight *weight = &a->weight;
  const int storage = weight->storage, packed = storage == PACKED;
  const uint16_t window = packed ? weight->headers[panel].window : 0;
  Exception *list = packed ? (Exception *)weight->exceptions + weight->headers[panel].first_exception : NULL;
  char *to = (char *)weight->panels + panel * stretches_of(weight->inputs) * share_bytes(storage);
  for (i64 stretch = 0; stretch < stretches_of(weight->inputs); stretch++, to += share_bytes(storage)) {
    halves plain[UNITS][4];
    if (weight->rounded) gather(1, a, panel, stretch, window, (uint16_t *)plain);
    else gather(0, a, panel, stretch, window, (uint16_t *)plain);
    if (packed) list = list_exceptions((uint16_t *)plain, stretch * STRETCH_WEIGHTS, window, list);
    for (int unit = 0; unit < UNITS; unit++) {
      halves *place = (halves *)(to + unit_offset(storage, weight->plane_bytes, unit));
      if (packed) pack_unit(plain[unit], window, place);
      else memcpy(place, plain[unit], sizeof plain[unit]);
    }
  }
  if (packed) list->place = UINT32_MAX;
}

void store_stretches(const Store *a) {
  parallel(store_panel, a, divide_up(a->weight.outputs, PANEL), a->weight.outputs * a->weight.inputs);
}
EXPORT_KERNEL(store_stretches, Store);

void read_stretches(const Weight *weight, i64 row, float *out) {
  Reader reader = reader_at(weight, row / PANEL, 0);
  _Alignas(LINE) uint16_t staged[STRETCH_WEIGHTS];
  for (i64 k = 0; k < weight->inputs; k++) {
    if (k % STRETCH == 0) stage(&reader, staged);
    ((uint32_t *)out)[k] = (uint32_t)staged[place_in_stretch(weight->rounded, k % STRETCH, row % PANEL)] << 16;
  }
}
