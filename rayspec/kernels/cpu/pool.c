// Runs recorded kernel calls on a pool of threads.
//
// Each thread owns a contiguous range of a job's items, so that its weights stream from memory in order. When its range
// is empty, the thread steals items from the back of the other ranges. A job never waits for a thread that took no
// item, so a sleeping or descheduled thread costs little.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_THREADS 256
#define MIN_PARALLEL_WORK 32768
#define SPINS_PER_YIELD 128
#define NO_ITEM (-1)

// An idle thread spins for this long before it sleeps, which bridges the Python between two forward passes.
#define SPIN_NANOSECONDS 400000

// These are the items that each thread has left. A range is one word, (first << 32 | end), so that one
// compare-and-swap can take an item from either end.
static struct {
  _Alignas(CACHE_LINE) _Atomic uint64_t range;
} queues[MAX_THREADS];

static Task job_task;
static const void *job_context;
static _Alignas(CACHE_LINE) _Atomic i64 num_unfinished_items;
static _Alignas(CACHE_LINE) _Atomic uint64_t job_id;

// The calling thread counts as thread 0. A thread that has started but is not active sleeps.
static int num_started_threads = 1;
static _Atomic int num_active_threads = 1;
static _Atomic int num_sleeping_threads;

static pthread_mutex_t caller_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_condition = PTHREAD_COND_INITIALIZER;

i64 monotonic_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int spin_once(unsigned num_spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  if (num_spins % SPINS_PER_YIELD) return 0;
  sched_yield();
  return 1;
}

// Takes one item from a thread's queue, or returns NO_ITEM.
static i64 take_item(int owner, int from_front) {
  uint64_t range = queues[owner].range;
  for (;;) {
    const uint32_t first = range >> 32;
    const uint32_t end = (uint32_t)range;
    if (first >= end) return NO_ITEM;

    const uint64_t remaining = from_front ? range + (1ULL << 32) : range - 1;
    if (atomic_compare_exchange_weak(&queues[owner].range, &range, remaining)) return from_front ? first : end - 1;
  }
}

// Runs the items of this thread's own queue, and then steals from the other queues until all are empty.
static void drain_queues(int thread_id) {
  const int num_threads = num_active_threads;
  i64 num_finished = 0;
  for (int distance = 0; distance < num_threads; distance++) {
    const int owner = (thread_id + distance) % num_threads;
    for (;;) {
      const i64 item = take_item(owner, distance == 0);
      if (item == NO_ITEM) break;
      // Read the task only after taking an item. The job cannot end, or be replaced, until that item is counted.
      job_task(job_context, item);
      num_finished++;
    }
  }
  if (num_finished) num_unfinished_items -= num_finished;
}

static void spin_until_job(int thread_id, uint64_t last_job_id) {
  const i64 deadline = monotonic_nanoseconds() + SPIN_NANOSECONDS;
  for (unsigned num_spins = 1; job_id == last_job_id && thread_id < num_active_threads; num_spins++) {
    if (spin_once(num_spins) && monotonic_nanoseconds() > deadline) return;
  }
}

static void sleep_until_woken(int thread_id, uint64_t last_job_id) {
  pthread_mutex_lock(&sleep_mutex);
  if (thread_id >= num_active_threads) {
    while (thread_id >= num_active_threads) pthread_cond_wait(&wake_condition, &sleep_mutex);
  } else {
    num_sleeping_threads++;
    if (job_id == last_job_id) pthread_cond_wait(&wake_condition, &sleep_mutex);
    num_sleeping_threads--;
  }
  pthread_mutex_unlock(&sleep_mutex);
}

static void *worker_main(void *argument) {
  const int thread_id = (int)(intptr_t)argument;
  uint64_t last_job_id = 0;
  for (;;) {
    spin_until_job(thread_id, last_job_id);
    if (job_id == last_job_id || thread_id >= num_active_threads) {
      sleep_until_woken(thread_id, last_job_id);
      continue;
    }
    last_job_id = job_id;
    drain_queues(thread_id);
  }
  return NULL;
}

static void wake_threads(void) {
  pthread_mutex_lock(&sleep_mutex);
  pthread_cond_broadcast(&wake_condition);
  pthread_mutex_unlock(&sleep_mutex);
}

void parallel_for(Task task, const void *context, i64 num_items, i64 work) {
  const int num_threads = num_active_threads;
  if (num_threads == 1 || num_items < 2 || work < MIN_PARALLEL_WORK) {
    for (i64 item = 0; item < num_items; item++) task(context, item);
    return;
  }

  job_task = task;
  job_context = context;
  num_unfinished_items = num_items;
  for (int i = 0; i < num_threads; i++) {
    const uint64_t first = num_items * i / num_threads;
    const uint64_t end = num_items * (i + 1) / num_threads;
    queues[i].range = first << 32 | end;
  }
  job_id++;
  if (num_sleeping_threads) wake_threads();

  drain_queues(0);
  for (unsigned num_spins = 1; num_unfinished_items; num_spins++) spin_once(num_spins);
}

typedef struct {
  void *memory;
  i64 bytes;
} ScratchBuffer;

void *scratch(enum ScratchLevel level, i64 bytes) {
  static _Thread_local ScratchBuffer buffers[NUM_SCRATCH_LEVELS];
  ScratchBuffer *buffer = &buffers[level];
  if (bytes > buffer->bytes) {
    free(buffer->memory);
    buffer->bytes = 2 * bytes;
    if (posix_memalign(&buffer->memory, CACHE_LINE, buffer->bytes)) {
      fputs("rayspec: out of memory in a CPU kernel\n", stderr);
      abort();
    }
  }
  return buffer->memory;
}

// Starts more threads if necessary. If the system refuses one, the pool goes on with the threads that it has.
static void set_num_threads(int num_threads) {
  while (num_started_threads < num_threads) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, worker_main, (void *)(intptr_t)num_started_threads)) break;
    pthread_detach(thread);
    num_started_threads++;
  }

  num_threads = min64(num_threads, num_started_threads);
  if (num_threads == num_active_threads) return;
  num_active_threads = num_threads;
  wake_threads();
}

// A program is a sequence of these calls. The next call begins after the last field of this call's arguments.
typedef struct {
  const Kernel *kernel;
  i64 args[];
} Call;

// Runs a program. This is the function through which Python runs every kernel.
void run_program(const Call *call, i64 num_calls, i64 num_threads) {
  pthread_mutex_lock(&caller_mutex);
  set_num_threads(min64(num_threads, MAX_THREADS));
  for (i64 i = 0; i < num_calls; i++) {
    call->kernel->run(call->args);
    call = (const Call *)(call->args + call->kernel->num_fields);
  }
  pthread_mutex_unlock(&caller_mutex);
}
