// Exchanges between the ranks on one machine, through shared memory.
//
// In a turn, each rank fills its buffer, raises its count, and waits for all the others' counts. So no rank is ever more
// than one turn ahead, and two buffers for each, used alternately, are enough.
#include <stdatomic.h>
#include <time.h>

#include "pool.h"

#define BUFFER_BYTES (1 << 19)
#define ITEM_BYTES (1 << 14)
#define SPIN_NANOSECONDS 2000000  // ranks of uneven sizes wait for each other this long within a pass
#define NAP_NANOSECONDS 50000

typedef struct {
  _Alignas(128) _Atomic i64 turns;
  _Alignas(128) char buffers[2][BUFFER_BYTES];
} Member;

typedef struct {
  Member *members;
  i64 *failed;  // set for good, once a wait has passed its time limit
  i64 rank, size, patience;  // in nanoseconds
  char *data;
  i64 bytes;
  char *out;  // for `gather_ranks`: [size, bytes], or null
} Exchange;

i64 member_bytes(void) { return sizeof(Member); }

// Shares some of the data. Returns the buffer in which every rank has it, or -1.
static int take_turn(const Exchange *a, i64 first, i64 bytes) {
  Member *own = &a->members[a->rank];
  const i64 turn = own->turns + 1, began = nanoseconds();
  if (*a->failed) return -1;
  memcpy(own->buffers[turn & 1], a->data + first, bytes);
  own->turns = turn;
  for (i64 rank = 0; rank < a->size; rank++)
    for (unsigned spins = 1; a->members[rank].turns < turn; spins++) {
      if (!relax(spins)) continue;
      const i64 waited = nanoseconds() - began;
      if (waited > a->patience) return *a->failed = 1, -1;
      if (waited > SPIN_NANOSECONDS) nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
    }
  return turn & 1;
}

typedef struct {
  const Exchange *exchange;
  i64 buffer, first, bytes;
} Part;

static void add_item(const void *context, i64 item) {
  const Part *part = context;
  const Exchange *a = part->exchange;
  const i64 end = smaller(part->bytes, (item + 1) * ITEM_BYTES);
  for (i64 at = item * ITEM_BYTES; at < end; at += sizeof(floats)) {
    floats total = load(a->members[0].buffers[part->buffer] + at);
    for (i64 rank = 1; rank < a->size; rank++) total += load(a->members[rank].buffers[part->buffer] + at);
    store_some((float *)(a->data + part->first + at), total, (end - at) / sizeof(float));
  }
}

// Sums floats in place, in rank order.
void sum_ranks(const Exchange *a) {
  for (Part part = {a}; part.first < a->bytes; part.first += part.bytes) {
    part.bytes = smaller(BUFFER_BYTES, a->bytes - part.first);
    if ((part.buffer = take_turn(a, part.first, part.bytes)) < 0) return;
    parallel(add_item, &part, divide_up(part.bytes, ITEM_BYTES), part.bytes);
  }
}
EXPORT_KERNEL(sum_ranks, Exchange);

void gather_ranks(const Exchange *a) {
  for (i64 first = 0; first < a->bytes; first += BUFFER_BYTES) {
    const i64 bytes = smaller(BUFFER_BYTES, a->bytes - first), buffer = take_turn(a, first, bytes);
    if (buffer < 0) return;
    for (i64 rank = 0; a->out && rank < a->size; rank++)
      memcpy(a->out + rank * a->bytes + first, a->members[rank].buffers[buffer], bytes);
  }
}
EXPORT_KERNEL(gather_ranks, Exchange);
