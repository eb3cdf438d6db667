// Arranges a matrix in panels, and reads its rows back out as embeddings.
#include "unpack.h"

#define PAGE_BYTES 4096
#define COPY_INPUTS 32

// ---- What Python asks about the build and the layout ----

int has_fused_multiply_add(void) { return WITH_FMA; }
i64 get_panel_width(void) { return PANEL_WIDTH; }
i64 get_inputs_per_step(int type) { return inputs_per_step(type); }
i64 get_num_planes(int type) { return num_planes(type); }

// Planes start at different places in a page. Otherwise their streams would compete for the same cache sets.
i64 get_plane_bytes(int type, int outputs, int num_steps) {
  const i64 bytes = num_panels(outputs) * panel_bytes(type, num_steps);
  return ceil_div(bytes, PAGE_BYTES) * PAGE_BYTES + 17 * CACHE_LINE;
}

// ---- Arranging a type without groups ----

typedef struct {
  const char *matrix;  // [outputs, num_steps]. An element is one output channel's codes for one step.
  char *panels;        // The planes, which start as zeros.
  i64 type;
  i64 outputs;
  i64 num_steps;
  i64 plane_bytes;
} StorePanelsArgs;

// Rows that are a page apart share a cache set. So each row's next COPY_INPUTS elements are first copied to a small
// buffer, and the steps are gathered from there.
INLINE void store_panel_of_type(const int type, const StorePanelsArgs *args, i64 panel) {
  const i64 size = step_bytes(type) / PANEL_WIDTH;
  const i64 num_steps = args->num_steps;
  const i64 num_channels = min64(PANEL_WIDTH, args->outputs - panel * PANEL_WIDTH);
  const char *source = args->matrix + panel * PANEL_WIDTH * num_steps * size;
  char *panel_start = args->panels + panel * panel_bytes(type, num_steps);

  for (i64 first = 0; first < num_steps; first += COPY_INPUTS) {
    const i64 count = min64(COPY_INPUTS, num_steps - first);
    char buffer[PANEL_WIDTH][COPY_INPUTS * 4];
    if (num_channels < PANEL_WIDTH) memset(buffer, 0, sizeof buffer);
    for (i64 channel = 0; channel < num_channels; channel++) {
      memcpy(buffer[place_in_step(type, channel)], source + (channel * num_steps + first) * size, count * size);
    }

    for (i64 k = 0; k < count; k++) {
      char *step = panel_start + step_offset(type, args->plane_bytes, first + k);
      UNROLL for (int place = 0; place < PANEL_WIDTH; place++) {
        memcpy(step + place * size, buffer[place] + k * size, size);
      }
    }
  }
}

static void store_panel(const void *context, i64 panel) {
  const StorePanelsArgs *args = context;
#define STORE_CASE(TYPE, name)                                     \
  case TYPE:                                                       \
    if (!is_grouped(TYPE)) store_panel_of_type(TYPE, args, panel); \
    break;

  switch (args->type) { FOR_EACH_PANEL_TYPE(STORE_CASE) }
}

void store_panels(const StorePanelsArgs *args) {
  parallel_for(store_panel, args, num_panels(args->outputs), args->outputs * args->num_steps);
}
EXPORT_KERNEL(store_panels, StorePanelsArgs);

// ---- Embedding ----

// The embeddings are read out of the panels, so that a model whose output head is tied to them stores them once.
typedef struct {
  Weight weight;  // Its type is not a grouped one.
  const int32_t *token_ids;
  float *out;  // [num_rows, inputs]
  i64 num_rows;
  i64 first_token_id;  // The token of the weight's first row. Other ranks have the earlier tokens.
} EmbedArgs;

INLINE void read_panel_row(const int type, const Weight *weight, i64 output, float *out) {
  const char *panel_start = weight->panels + output / PANEL_WIDTH * panel_bytes(type, weight->num_steps);
  const i64 channel = output % PANEL_WIDTH;

  for (i64 k = 0; k < weight->inputs; k++) {
    const char *step = panel_start + step_offset(type, weight->plane_bytes, k / inputs_per_step(type));
    if (has_int16_activations(type)) {
      const int8_t code = ((const int8_t *)step)[INTEGER_DOT_INPUTS * channel + k % INTEGER_DOT_INPUTS];
      out[k] = code * ((const float *)weight->scales)[output];
    } else {
      vec_f32 channels[2];
      unpack_step(type, step, &channels[0], &channels[1]);
      out[k] = channels[channel / LANES][channel % LANES];
    }
  }
}

static void embed_row(const void *context, i64 row) {
  const EmbedArgs *args = context;
  const Weight *weight = &args->weight;
  const i64 output = args->token_ids[row] - args->first_token_id;
  float *out = args->out + row * weight->inputs;

  if (output < 0 || output >= weight->outputs) {
    memset(out, 0, weight->inputs * sizeof(float));
    return;
  }
  if (is_block_type(weight->type)) return read_quant_block_row(weight, output, out);
  if (is_in_k_blocks(weight->type)) return read_k_block_row(weight, output, out);

#define READ_CASE(TYPE, name)                                         \
  case TYPE:                                                          \
    if (!is_grouped(TYPE)) read_panel_row(TYPE, weight, output, out); \
    break;

  switch (weight->type) { FOR_EACH_PANEL_TYPE(READ_CASE) }
}

void embed(const EmbedArgs *args) {
  parallel_for(embed_row, args, args->num_rows, args->num_rows * args->weight.inputs * PANEL_WIDTH);
}
EXPORT_KERNEL(embed, EmbedArgs);
