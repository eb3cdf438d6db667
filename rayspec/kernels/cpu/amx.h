// Intel's matrix unit, AMX. It has eight tile registers of AMX_ROWS rows, and each row is one vector.
#pragma once
#include "vector.h"

#define AMX_ROWS 16

#if WITH_AMX
// The compiler's own intrinsics for loads and stores do not tell it that they touch memory, so these use assembly.
#define AMX_ACCESS(text, address, stride) ({ __asm__ volatile(text : : "r"(address), "r"((i64)(stride)) : "memory"); })
#define amx_load(tmm, source, stride) AMX_ACCESS("tileloadd (%0,%1,1), %%tmm" #tmm, source, stride)
#define amx_store(tmm, destination, stride) AMX_ACCESS("tilestored %%tmm" #tmm ", (%0,%1,1)", destination, stride)

// This load hints that the data will not be read again soon.
#define amx_stream_load(tmm, source, stride) AMX_ACCESS("tileloaddt1 (%0,%1,1), %%tmm" #tmm, source, stride)

// Each of these adds activations @ weights to the sums. The arguments are the numbers of tile registers. The names of
// those for bytes give the type of the activations, and then that of the weights.
#define amx_dot_bf16(sums, activations, weights) ({ _tile_dpbf16ps(sums, activations, weights); })
#define amx_dot_i8_i8(sums, activations, weights) ({ _tile_dpbssd(sums, activations, weights); })
#define amx_dot_u8_i8(sums, activations, weights) ({ _tile_dpbusd(sums, activations, weights); })
#define amx_dot_i8_u8(sums, activations, weights) ({ _tile_dpbsud(sums, activations, weights); })

// The shapes of the registers. A register without rows cannot be used.
typedef struct {
  _Alignas(CACHE_LINE) uint8_t palette;
  uint8_t reserved[15];
  uint16_t row_bytes[16];
  uint8_t num_rows[16];
} AmxConfig;

INLINE void amx_load_config(const AmxConfig *config) { __asm__ volatile("ldtilecfg %0" : : "m"(*config)); }

// Gives all eight registers their full size. Other kernels on this thread may have left them in other shapes.
INLINE void amx_configure(void) {
  static const AmxConfig config = {
      .palette = 1,
      .row_bytes = {[0 ... 7] = VECTOR_BYTES},
      .num_rows = {[0 ... 7] = AMX_ROWS},
  };
  amx_load_config(&config);
}

// Registers 0 and 1 hold a panel's sums for the first AMX_ROWS rows. Registers 2 and 3 hold them for the next rows.
INLINE void amx_load_sums(i64 num_rows, vec_f32 sums[][2]) {
  amx_load(0, &sums[0][0], sizeof *sums);
  amx_load(1, &sums[0][1], sizeof *sums);
  if (num_rows > AMX_ROWS) {
    amx_load(2, &sums[AMX_ROWS][0], sizeof *sums);
    amx_load(3, &sums[AMX_ROWS][1], sizeof *sums);
  }
}

INLINE void amx_store_sums(i64 num_rows, vec_f32 sums[][2]) {
  amx_store(0, &sums[0][0], sizeof *sums);
  amx_store(1, &sums[0][1], sizeof *sums);
  if (num_rows > AMX_ROWS) {
    amx_store(2, &sums[AMX_ROWS][0], sizeof *sums);
    amx_store(3, &sums[AMX_ROWS][1], sizeof *sums);
  }
}
#endif
