// Collectives between the ranks on one machine, through shared memory.
//
// In a turn, each rank fills its buffer, raises its count of turns, and waits until every other rank has done the same.
// So no rank is ever more than one turn ahead, and two buffers for each rank, used alternately, are enough.
#include <stdatomic.h>
#include <time.h>

#include "pool.h"

#define BUFFER_BYTES (1 << 19)
#define ITEM_BYTES (1 << 14)
#define TIMED_OUT (-1)

// A rank spins for this long before it starts to nap. Ranks of uneven sizes wait that long for each other in a pass.
#define SPIN_NANOSECONDS 2000000
#define NAP_NANOSECONDS 50000

// This is one rank's part of the shared memory.
typedef struct {
  _Alignas(128) _Atomic i64 num_turns;
  _Alignas(128) char buffers[2][BUFFER_BYTES];
} Member;

typedef struct {
  Member *members;  // [world_size]
  i64 *has_failed;  // This is set for good, once a wait has timed out.
  i64 rank;
  i64 world_size;
  i64 timeout_nanoseconds;
  char *data;
  i64 num_bytes;
  char *out;  // [world_size, num_bytes], for `gather_ranks`. It is null on a rank that wants no result.
} CollectiveArgs;

i64 member_bytes(void) { return sizeof(Member); }

// Waits until a rank has begun a turn. Returns 0 if the time runs out first.
static int wait_for_turn(const CollectiveArgs *args, i64 rank, i64 turn, i64 start_time) {
  for (unsigned num_spins = 1; args->members[rank].num_turns < turn; num_spins++) {
    if (!spin_once(num_spins)) continue;

    const i64 waited = monotonic_nanoseconds() - start_time;
    if (waited > args->timeout_nanoseconds) return 0;
    if (waited > SPIN_NANOSECONDS) nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
  }
  return 1;
}

// Shares one chunk of the data. Returns the index of the buffer in which every rank has its chunk, or TIMED_OUT.
static int share_chunk(const CollectiveArgs *args, i64 offset, i64 num_bytes) {
  if (*args->has_failed) return TIMED_OUT;

  Member *own = &args->members[args->rank];
  const i64 start_time = monotonic_nanoseconds();
  const i64 turn = own->num_turns + 1;
  const int buffer = turn & 1;
  memcpy(own->buffers[buffer], args->data + offset, num_bytes);
  own->num_turns = turn;

  for (i64 rank = 0; rank < args->world_size; rank++) {
    if (!wait_for_turn(args, rank, turn, start_time)) {
      *args->has_failed = 1;
      return TIMED_OUT;
    }
  }
  return buffer;
}

typedef struct {
  const CollectiveArgs *args;
  i64 buffer;
  i64 offset;
  i64 num_bytes;
} Chunk;

// Sums ITEM_BYTES of a chunk over the ranks.
static void sum_item(const void *context, i64 item) {
  const Chunk *chunk = context;
  const CollectiveArgs *args = chunk->args;
  const i64 end = min64(chunk->num_bytes, (item + 1) * ITEM_BYTES);

  for (i64 byte = item * ITEM_BYTES; byte < end; byte += VECTOR_BYTES) {
    vec_f32 total = load(args->members[0].buffers[chunk->buffer] + byte);
    for (i64 rank = 1; rank < args->world_size; rank++) total += load(args->members[rank].buffers[chunk->buffer] + byte);
    store_partial((float *)(args->data + chunk->offset + byte), total, (end - byte) / sizeof(float));
  }
}

// Sums the ranks' floats in place, in rank order.
void sum_ranks(const CollectiveArgs *args) {
  for (i64 offset = 0; offset < args->num_bytes; offset += BUFFER_BYTES) {
    const i64 num_bytes = min64(BUFFER_BYTES, args->num_bytes - offset);
    const int buffer = share_chunk(args, offset, num_bytes);
    if (buffer == TIMED_OUT) return;

    const Chunk chunk = {.args = args, .buffer = buffer, .offset = offset, .num_bytes = num_bytes};
    parallel_for(sum_item, &chunk, ceil_div(num_bytes, ITEM_BYTES), num_bytes);
  }
}
EXPORT_KERNEL(sum_ranks, CollectiveArgs);

// Copies every rank's data to its row of `out`.
void gather_ranks(const CollectiveArgs *args) {
  for (i64 offset = 0; offset < args->num_bytes; offset += BUFFER_BYTES) {
    const i64 num_bytes = min64(BUFFER_BYTES, args->num_bytes - offset);
    const int buffer = share_chunk(args, offset, num_bytes);
    if (buffer == TIMED_OUT) return;
    if (!args->out) continue;

    for (i64 rank = 0; rank < args->world_size; rank++) {
      memcpy(args->out + rank * args->num_bytes + offset, args->members[rank].buffers[buffer], num_bytes);
    }
  }
}
EXPORT_KERNEL(gather_ranks, CollectiveArgs);
