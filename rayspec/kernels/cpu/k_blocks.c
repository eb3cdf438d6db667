// Stores a bfloat16 matrix in k-blocks, and reads its rows back out. k_blocks.h explains the layout.
#include "k_blocks.h"

#define WINDOW_EXPONENTS 16
#define SAMPLE_STRIDE 61  // A large panel's window is chosen from one weight in this many.
#define VECTOR_WEIGHTS (2 * LANES)

int packs_by_default(void) { return PACKS_BY_DEFAULT; }
i64 k_block_panel_bytes(int type, i64 inputs) { return num_k_blocks(inputs) * k_block_bytes(is_packed(type)); }

// Returns a vector in which the lanes of outliers have all of their bits set, and the other lanes are zero.
INLINE vec_u16 outlier_mask(vec_u16 weights, uint16_t window) {
  const vec_u16 above_window_start = (weights & 0x7fff) - window;
  return (vec_u16)((above_window_start & 0xf800) != 0);
}

// ---- Choosing the windows ----

typedef struct {
  const uint16_t *matrix;  // [outputs, inputs]
  PanelHeader *headers;    // [panels]
  i64 outputs;
  i64 inputs;
} ChooseWindowsArgs;

// Returns the window that holds the most weights.
static uint16_t best_window(const uint16_t *weights, i64 num_weights) {
  const i64 stride = num_weights < 64 * SAMPLE_STRIDE ? 1 : SAMPLE_STRIDE;
  i64 histogram[256] = {0};
  for (i64 i = 0; i < num_weights; i += stride) histogram[weights[i] >> 7 & 0xff]++;

  // No window includes exponent 255, of infinities and NaNs. So padding, which has the window's bits, is finite.
  i64 best_lowest = 0;
  i64 best_count = 0;
  i64 count = 0;
  for (int highest = 0; highest < 255; highest++) {
    count += histogram[highest];
    if (highest >= WINDOW_EXPONENTS) count -= histogram[highest - WINDOW_EXPONENTS];
    if (count > best_count) {
      best_count = count;
      best_lowest = max64(0, highest + 1 - WINDOW_EXPONENTS);
    }
  }
  return best_lowest << 7;
}

static i64 count_outliers(const uint16_t *weights, i64 num_weights, uint16_t window) {
  i64 num_outliers = 0;
  i64 i = 0;
  while (i + VECTOR_WEIGHTS <= num_weights) {
    // Count in 16-bit lanes, and empty them long before they can overflow. A set mask is -1, so it is subtracted.
    vec_u16 counts = {0};
    for (int n = 0; n < 1024 && i + VECTOR_WEIGHTS <= num_weights; n++) {
      counts -= outlier_mask((vec_u16)load(weights + i), window);
      i += VECTOR_WEIGHTS;
    }
    for (int lane = 0; lane < VECTOR_WEIGHTS; lane++) num_outliers += counts[lane];
  }

  for (; i < num_weights; i++) {
    if (outlier_mask((vec_u16){weights[i]}, window)[0]) num_outliers++;
  }
  return num_outliers;
}

static void choose_panel_window(const void *context, i64 panel) {
  const ChooseWindowsArgs *args = context;
  const uint16_t *weights = args->matrix + panel * PANEL_WIDTH * args->inputs;
  const i64 num_weights = min64(PANEL_WIDTH, args->outputs - panel * PANEL_WIDTH) * args->inputs;

  const uint16_t window = best_window(weights, num_weights);
  const i64 list_length = count_outliers(weights, num_weights, window) + 1;  // One more entry ends the list.
  args->headers[panel] = (PanelHeader){.first_outlier = list_length, .window = window};
}

// Chooses each panel's window. In `first_outlier` it leaves the length of the panel's list, for Python to add up.
void choose_windows(const ChooseWindowsArgs *args) {
  parallel_for(choose_panel_window, args, num_panels(args->outputs), args->outputs * args->inputs);
}
EXPORT_KERNEL(choose_windows, ChooseWindowsArgs);

// ---- Storing ----

typedef struct {
  Weight weight;           // Its planes and its outliers are written.
  const uint16_t *matrix;  // [outputs, inputs]
} StoreKBlocksArgs;

// Copies one k-block out of the matrix, in its staged order. Places beyond the matrix's edges get `padding`.
INLINE void gather_k_block(const int bf16_activations, const StoreKBlocksArgs *args, i64 panel, i64 k_block,
                           uint16_t padding, uint16_t *staged) {
  const i64 inputs = args->weight.inputs;
  const i64 num_inputs = min64(K_BLOCK, inputs - k_block * K_BLOCK);
  const i64 num_channels = min64(PANEL_WIDTH, args->weight.outputs - panel * PANEL_WIDTH);
  const uint16_t *source = args->matrix + panel * PANEL_WIDTH * inputs + k_block * K_BLOCK;

  if (num_inputs < K_BLOCK || num_channels < PANEL_WIDTH) {
    for (int channel = 0; channel < PANEL_WIDTH; channel++) {
      for (int k = 0; k < K_BLOCK; k++) {
        const int is_inside = channel < num_channels && k < num_inputs;
        staged[place_in_k_block(bf16_activations, k, channel)] = is_inside ? source[channel * inputs + k] : padding;
      }
    }
    return;
  }

  for (int channel = 0; channel < PANEL_WIDTH; channel++) {
    prefetch_l2(source + channel * inputs + 2 * K_BLOCK);
    _Pragma("GCC unroll 32") for (int k = 0; k < K_BLOCK; k++) {
      staged[place_in_k_block(bf16_activations, k, channel)] = source[channel * inputs + k];
    }
  }
}

// Appends a staged k-block's outliers to a list, and returns the list's new end.
static Outlier *append_outliers(const uint16_t *staged, uint32_t first_index, uint16_t window, Outlier *list_end) {
  for (int first = 0; first < K_BLOCK_WEIGHTS; first += VECTOR_WEIGHTS) {
    const vec_u16 mask = outlier_mask(*(const vec_u16 *)(staged + first), window);
    if (!any_lane((vec_i32)mask)) continue;

    for (int lane = 0; lane < VECTOR_WEIGHTS; lane++) {
      if (!mask[lane]) continue;
      *list_end = (Outlier){.index = first_index + first + lane, .bits = staged[first + lane]};
      list_end++;
    }
  }
  return list_end;
}

// Packs four vectors into three. `unpack_vector` is the inverse.
INLINE void pack_unit(const vec_u16 unit[UNIT_VECTORS], uint16_t window, vec_u16 packed[PACKED_UNIT_VECTORS]) {
  const vec_u16 fourth = unit[3] - window;
  const vec_u16 pieces[PACKED_UNIT_VECTORS] = {
      fourth << 11,                                     // Bits 0 to 3.
      fourth << 7,                                      // Bits 4 to 7.
      (fourth << 3 & 0x3800) | (fourth >> 1 & 0x4000),  // Bits 8 to 10, and the sign.
  };
  UNROLL for (int v = 0; v < PACKED_UNIT_VECTORS; v++) {
    packed[v] = ((unit[v] - window) & OWN_BITS) | (pieces[v] & SPARE_BITS);
  }
}

static void store_panel(const void *context, i64 panel) {
  const StoreKBlocksArgs *args = context;
  const Weight *weight = &args->weight;
  const int packed = is_packed(weight->type);
  char *destination = (char *)weight->panels + panel * k_block_panel_bytes(weight->type, weight->inputs);

  uint16_t window = 0;
  Outlier *list_end = NULL;
  if (packed) {
    window = weight->headers[panel].window;
    list_end = (Outlier *)weight->outliers + weight->headers[panel].first_outlier;
  }

  for (i64 k_block = 0; k_block < num_k_blocks(weight->inputs); k_block++) {
    vec_u16 units[UNITS_PER_K_BLOCK][UNIT_VECTORS];
    uint16_t *staged = (uint16_t *)units;
    if (has_bf16_activations(weight->type)) gather_k_block(1, args, panel, k_block, window, staged);
    else gather_k_block(0, args, panel, k_block, window, staged);
    if (packed) list_end = append_outliers(staged, k_block * K_BLOCK_WEIGHTS, window, list_end);

    for (int unit = 0; unit < UNITS_PER_K_BLOCK; unit++) {
      vec_u16 *stored = (vec_u16 *)(destination + unit_offset(packed, weight->plane_bytes, unit));
      if (packed) pack_unit(units[unit], window, stored);
      else memcpy(stored, units[unit], sizeof units[unit]);
    }
    destination += k_block_bytes(packed);
  }
  if (packed) list_end->index = END_OF_OUTLIERS;
}

void store_k_blocks(const StoreKBlocksArgs *args) {
  const Weight *weight = &args->weight;
  parallel_for(store_panel, args, num_panels(weight->outputs), weight->outputs * weight->inputs);
}
EXPORT_KERNEL(store_k_blocks, StoreKBlocksArgs);

// ---- Reading ----

// Writes one output channel's weights to `out` [inputs].
void read_k_block_row(const Weight *weight, i64 output, float *out) {
  const int bf16_activations = has_bf16_activations(weight->type);
  KBlockReader reader = reader_at(weight, output / PANEL_WIDTH, 0);
  _Alignas(CACHE_LINE) uint16_t staged[K_BLOCK_WEIGHTS];

  for (i64 k = 0; k < weight->inputs; k++) {
    if (k % K_BLOCK == 0) stage_k_block(&reader, staged);
    const uint32_t bits = staged[place_in_k_block(bf16_activations, k % K_BLOCK, output % PANEL_WIDTH)];
    ((uint32_t *)out)[k] = bits << 16;
  }
}
