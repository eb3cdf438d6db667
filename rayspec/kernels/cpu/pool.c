// Runs recorded operations on a pool of threads.
//
// Each thread owns a contiguous share of a job's items, so that its weights stream in order, and then
// steals from the back of the other shares. A job never waits for a thread that took no item, so a
// sleeping or descheduled thread costs little.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_THREADS 256
#define SMALL_WORK 32768
#define SPIN_NANOSECONDS 400000  // bridges the Python between two passes; after that a thread sleeps

static struct {
  _Alignas(64) _Atomic uint64_t range;  // first item << 32 | end
} shares[MAX_THREADS];

static Task job_task;
static const void *job_context;
static _Alignas(64) _Atomic i64 unfinished;
static _Alignas(64) _Atomic uint64_t generation;
static _Atomic int active = 1, sleepers;
static int started = 1;
static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, bedroom = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;

i64 nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int relax(unsigned spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  if (spins % 128) return 0;
  sched_yield();
  return 1;
}

static i64 take(int share, int from_front) {
  uint64_t range = shares[share].range;
  for (;;) {
    uint32_t first = range >> 32, end = (uint32_t)range;
    if (first >= end) return -1;
    uint64_t rest = from_front ? range + (1ULL << 32) : range - 1;
    if (atomic_compare_exchange_weak(&shares[share].range, &range, rest)) return from_front ? first : end - 1;
  }
}

static void work_through(int self) {
  i64 finished = 0;
  int threads = active;
  // The task is read after an item is taken: the job cannot end while that item is uncounted.
  for (int step = 0; step < threads; step++)
    for (i64 item; (item = take((self + step) % threads, step == 0)) >= 0; finished++) job_task(job_context, item);
  if (finished) unfinished -= finished;
}

static void *serve(void *argument) {
  int self = (int)(intptr_t)argument;
  for (uint64_t seen = 0;;) {
    i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; generation == seen && self < active; spins++)
      if (relax(spins) && nanoseconds() > deadline) break;
    if (generation == seen || self >= active) {
      pthread_mutex_lock(&bedroom);
      if (self >= active) {
        while (self >= active) pthread_cond_wait(&alarm_bell, &bedroom);
      } else {
        sleepers++;
        if (generation == seen) pthread_cond_wait(&alarm_bell, &bedroom);
        sleepers--;
      }
      pthread_mutex_unlock(&bedroom);
      continue;
    }
    seen = generation;
    work_through(self);
  }
  return NULL;
}

static void wake(void) {
  pthread_mutex_lock(&bedroom);
  pthread_cond_broadcast(&alarm_bell);
  pthread_mutex_unlock(&bedroom);
}

void parallel(Task task, const void *context, i64 items, i64 work) {
  int threads = active;
  if (threads == 1 || items < 2 || work < SMALL_WORK) {
    for (i64 item = 0; item < items; item++) task(context, item);
    return;
  }
  job_task = task;
  job_context = context;
  unfinished = items;
  for (int i = 0; i < threads; i++)
    shares[i].range = (uint64_t)(items * i / threads) << 32 | (uint64_t)(items * (i + 1) / threads);
  generation++;
  if (sleepers) wake();
  work_through(0);
  for (unsigned spins = 1; unfinished; spins++) relax(spins);
}

void *scratch(enum Purpose purpose, i64 bytes) {
  static _Thread_local struct { void *memory; i64 bytes; } held[3];
  if (bytes > held[purpose].bytes) {
    free(held[purpose].memory);
    held[purpose].bytes = 2 * bytes;
    if (posix_memalign(&held[purpose].memory, 64, 2 * bytes)) {
      fputs("rayspec: out of memory in a CPU kernel\n", stderr);
      abort();
    }
  }
  return held[purpose].memory;
}

static void use_threads(int threads) {
  for (pthread_t thread; started < threads; started++) {
    if (pthread_create(&thread, NULL, serve, (void *)(intptr_t)started)) break;
    pthread_detach(thread);
  }
  threads = smaller(threads, started);
  if (threads == active) return;
  active = threads;
  wake();
}

typedef struct {
  const Kernel *kernel;
  i64 arguments[];  // The next operation begins after the kernel's last field.
} Operation;

void run(const Operation *operation, i64 count, i64 threads) {
  pthread_mutex_lock(&caller);
  use_threads(smaller(threads, MAX_THREADS));
  for (i64 i = 0; i < count; i++) {
    operation->kernel->run(operation->arguments);
    operation = (const Operation *)(operation->arguments + operation->kernel->fields);
  }
  pthread_mutex_unlock(&caller);
}
