// How Python calls a kernel, and the thread pool that every kernel shares.
#pragma once
#include "vector.h"

// A kernel takes one struct, whose fields are all 8 bytes wide: pointers, `i64` and `double`. native.py packs a call's
// arguments in the order of those fields.
typedef struct {
  void (*run)(const void *args);
  i64 num_fields;
} Kernel;

// Lets Python call a kernel. The struct alone decides how many arguments a call has, in both languages.
#define EXPORT_KERNEL(name, Args)                                                                     \
  _Static_assert(_Generic(&name, void (*)(const Args *): 1, default: 0), #name " does not take " #Args); \
  const Kernel name##_kernel = {(void (*)(const void *))name, sizeof(Args) / sizeof(i64)}

typedef void (*Task)(const void *context, i64 item);

// Runs task(context, item) for each item below `num_items`, on the pool's threads. `work` is a rough count of the
// multiply-adds of all the items together. A small job stays on the calling thread.
void parallel_for(Task task, const void *context, i64 num_items, i64 work);

// Each thread has one scratch buffer for each level of a call, so an inner level never overwrites an outer one.
enum ScratchLevel { SCRATCH_EXPERT, SCRATCH_KERNEL, SCRATCH_ITEM, NUM_SCRATCH_LEVELS };

// Returns memory that is private to the calling thread and aligned to a cache line. The memory is valid until the
// thread's next call with the same level.
void *scratch(enum ScratchLevel level, i64 bytes);

// Takes one step of a busy wait. Now and then it offers the core to other processes, and only then returns 1.
int spin_once(unsigned num_spins);

i64 monotonic_nanoseconds(void);
