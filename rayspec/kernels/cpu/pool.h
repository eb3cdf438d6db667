// How Python calls a kernel, and the thread pool that every kernel shares.
#pragma once
#include "vector.h"

// A kernel takes one struct, whose fields are all 8 bytes wide. native.py packs a call's arguments in that order.
typedef struct {
  void (*run)(const void *arguments);
  i64 fields;
} Kernel;

// Lets Python call a kernel. The struct alone decides how many arguments a call has, in both languages.
#define EXPORT_KERNEL(name, Arguments)                                                   \
  _Static_assert(_Generic(&name, void (*)(const Arguments *): 1, default: 0),            \
                 #name " does not take " #Arguments);                                    \
  const Kernel name##_kernel = {(void (*)(const void *))name, sizeof(Arguments) / sizeof(i64)}

typedef void (*Task)(const void *context, i64 item);

// Runs task(context, i) for each i below `items`. `work` is a rough count of multiply-adds in all:
// a small job stays on the calling thread.
void parallel(Task task, const void *context, i64 items, i64 work);

// Memory private to the calling thread, aligned to a cache line and valid until the thread's next
// call with the same purpose.
enum Purpose { FOR_EXPERT, FOR_OPERATION, FOR_ITEM };
void *scratch(enum Purpose purpose, i64 bytes);

// One step of a busy wait. Now and then it offers the core to other processes, and then returns 1.
int relax(unsigned spins);

i64 nanoseconds(void);
