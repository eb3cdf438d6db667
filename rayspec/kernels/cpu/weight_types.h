// The table of weight types, as C sees it. kernels/weight_types.py defines the rows and explains the columns.
//
// The build writes those rows into weight_type_table.h. In short, that header reads:
//
//   enum ActivationType { ACTIVATIONS_FLOAT32 = 0, ... };
//   enum ScaleType { SCALES_NONE = 0, ... };
//   enum CpuLayout { LAYOUT_PANELS = 0, ... };
//   enum WeightType { TYPE_FLOAT32 = 0, TYPE_BFLOAT16 = 1, ..., NUM_WEIGHT_TYPES };
//   #define WEIGHT_TRAITS_ROWS [TYPE_FLOAT32] = {.bits = 32, ...}, ...
//   #define FOR_EACH_PANEL_TYPE(X) X(TYPE_FLOAT32, float32) X(TYPE_BFLOAT16, bfloat16) ...
//   #define FOR_EACH_BLOCK_TYPE(X) X(TYPE_Q4_0) X(TYPE_Q4_1) ...
//
// A kernel is compiled once for each type, with the type as a constant. The compiler then reads the table itself, and
// no look-up is left in the kernel's loops.
#pragma once
#include "vector.h"
#include "weight_type_table.h"

typedef struct {
  int bits;
  int activation_type;
  int scale_type;
  int is_grouped;
  int has_zero_points;
  int layout;
  int zero_code;
  int max_code;
  int has_minimums;
  int scales_per_group;
  int has_levels;
  uint8_t levels[16];  // These are raised by the zero code.
} WeightTraits;

static const WeightTraits WEIGHT_TRAITS[NUM_WEIGHT_TYPES] = {WEIGHT_TRAITS_ROWS};

INLINE int is_grouped(int type) { return WEIGHT_TRAITS[type].is_grouped; }
INLINE int has_zero_points(int type) { return WEIGHT_TRAITS[type].has_zero_points; }
INLINE int is_in_k_blocks(int type) { return WEIGHT_TRAITS[type].layout == LAYOUT_K_BLOCKS; }
INLINE int is_block_type(int type) { return WEIGHT_TRAITS[type].layout == LAYOUT_QUANT_BLOCKS; }
INLINE int has_e8m0_scales(int type) { return WEIGHT_TRAITS[type].scale_type == SCALES_GROUP_E8M0; }
INLINE int has_int16_activations(int type) { return WEIGHT_TRAITS[type].activation_type == ACTIVATIONS_INT16; }
INLINE int has_bf16_activations(int type) { return WEIGHT_TRAITS[type].activation_type == ACTIVATIONS_BFLOAT16; }

// Returns the bytes of one element, for a type whose elements fill whole bytes.
INLINE i64 element_bytes(int type) { return WEIGHT_TRAITS[type].bits / 8; }

// Returns the bytes of one stored scale.
INLINE i64 scale_bytes(int type) { return has_e8m0_scales(type) ? 1 : sizeof(float); }
