// Packs weights in panels, and reads rows back out.
#include "panels.h"

i64 panel_width(void) { return PANEL; }
i64 int8_group(void) { return INT8_GROUP; }
i64 plane_count(int storage) { return planes_of(storage); }

i64 plane_bytes(int storage, int outputs, int inputs) {
  return padded_plane(divide_up(outputs, PANEL) * panel_bytes(storage, inputs));
}

typedef struct {
  const char *weight;  // [outputs, inputs]
  char *panels;        // zeroed
  i64 storage, outputs, inputs, plane_bytes;
} Pack;

INLINE void pack_elements(const int storage, const Pack *a, i64 panel) {
  const i64 size = element_size(storage), columns = smaller(PANEL, a->outputs - panel * PANEL), inputs = a->inputs;
  const char *from = a->weight + panel * PANEL * inputs * size;
  char *start = a->panels + panel * panel_bytes(storage, inputs);
  for (i64 first = 0; first < inputs; first += 32) {  // rows a page apart share a cache set, so each is copied out once
    char stretch[PANEL][32 * 4];
    const i64 count = smaller(32, inputs - first);
    if (columns < PANEL) memset(stretch, 0, sizeof stretch);
    for (i64 column = 0; column < columns; column++)
      memcpy(stretch[place_in_step(storage, column)], from + (column * inputs + first) * size, count * size);
    for (i64 k = 0; k < count; k++) {
      char *to = start + step_offset(storage, a->plane_bytes, first + k);
      UNROLL for (int place = 0; place < PANEL; place++) memcpy(to + place * size, stretch[place] + k * size, size);
    }
  }
}

static void pack_panel(const void *context, i64 panel) {
  const Pack *a = context;
  if (a->storage == FLOAT32) pack_elements(FLOAT32, a, panel);
  else if (a->storage == BFLOAT16) pack_elements(BFLOAT16, a, panel);
  else if (a->storage == INT8) pack_elements(INT8, a, panel);
  else pack_elements(FLOAT16, a, panel);
}

void pack(const Pack *a) { parallel(pack_panel, a, divide_up(a->outputs, PANEL), a->outputs * a->inputs); }
EXPORT_KERNEL(pack, Pack);

// Reads embeddings out of the packed panels, so that a tied output head is held once.
typedef struct {
  Weight weight;
  const int32_t *tokens;
  float *out;  // [rows, inputs]
  i64 rows, first_token;
} Embed;

static void embed_row(const void *context, i64 row) {
  const Embed *a = context;
  const Weight *weight = &a->weight;
  i64 token = a->tokens[row] - a->first_token;
  float *out = a->out + row * weight->inputs;
  if (token < 0 || token >= weight->outputs) {
    memset(out, 0, weight->inputs * sizeof(float));
    return;
  }
  if (in_stretches(weight)) return read_stretches(weight, token, out);
  const char *w = weight->panels + token / PANEL * panel_bytes(weight->storage, weight->width);
  const i64 column = token % PANEL;
  for (i64 k = 0; k < weight->inputs; k++) {
    if (weight->storage == INT8) {
      const int8_t *step = (const int8_t *)w + step_offset(INT8, weight->plane_bytes, k / INT8_GROUP);
      out[k] = step[INT8_GROUP * column + k % INT8_GROUP] * weight->scales[token];
    } else {
      floats halves[2];
      widen(weight->storage, w + step_offset(weight->storage, weight->plane_bytes, k), &halves[0], &halves[1]);
      out[k] = halves[column / LANES][column % LANES];
    }
  }
}

void embed(const Embed *a) { parallel(embed_row, a, a->rows, a->rows * a->weight.inputs * PANEL); }
EXPORT_KERNEL(embed, Embed);
