// The thread pool that every kernel shares.
#pragma once
#include "vector.h"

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
