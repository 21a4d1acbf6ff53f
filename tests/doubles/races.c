/* Finds races between streams, and between the blocks of one kernel. */
#include "tests/doubles/internal.h"
#include "tests/doubles/simt.h"

#include <stdlib.h>
#include <string.h>

/* ---- Races between streams. Work on two streams races if both touch the same bytes, one of them
 * writes, and no wait orders them. Each word of GPU memory therefore remembers its latest write,
 * and its latest reads on two streams. */

enum { POSITION_BITS = 26 };

static uint32_t packed_running_work(void) {
  return (uint32_t)running_work.stream << POSITION_BITS | (uint32_t)running_work.position;
}

static bool precedes_running_work(uint32_t packed_id) {
  work_id earlier = {(int)(packed_id >> POSITION_BITS), packed_id & ((1U << POSITION_BITS) - 1)};
  return packed_id == 0 || earlier.stream == running_work.stream || running_work_follows(earlier);
}

static bool is_race(word_history *word, uint32_t now, bool is_write) {
  bool reads_precede =
      precedes_running_work(word->reads[0]) && precedes_running_work(word->reads[1]);
  if (!precedes_running_work(word->write) || (is_write && !reads_precede)) return true;
  if (is_write)
    *word = (word_history){.write = now};
  else
    word->reads[!precedes_running_work(word->reads[0])] = now;
  return false;
}

static void report_race(bool is_write) {
  if (!faults.only_counts_races)
    violation("%s %s memory that another stream uses, with no wait between them", running_work_name,
              is_write ? "writes" : "reads");
  counters.races++;
}

void note_access(const void *memory, size_t bytes, bool is_write) {
  word_history *first = history_of(memory);
  if (!first || bytes == 0) return;
  const word_history *last = history_of((const char *)memory + bytes - 1);
  uint32_t now = packed_running_work();
  for (word_history *word = first; word <= last;) {
    word_history before = *word;
    if (is_race(word, now, is_write)) {
      report_race(is_write);
      return;
    }
    /* Neighbouring words usually have the same history, and then need no check of their own. */
    word_history after = *word++;
    while (word <= last && memcmp(word, &before, sizeof before) == 0) *word++ = after;
  }
}

/* ---- A block may read a table entry that another block of the same kernel wrote only if:
 *
 *   the writing thread then made a __threadfence, and then an atomic operation; and
 *   a thread of the reading block made an atomic operation on that counter, and then a
 *   __threadfence; and that thread is the reader, or a __syncthreads came between.
 *
 * Blocks run one at a time here, so a missing fence would not show in the values read. */

typedef struct table_write {
  const char *start, *end;
  unsigned thread;
  bool is_fenced;
  const unsigned *released_by; /* the counter of the atomic operation after the fence */
} table_write;

typedef struct thread_order {
  const unsigned *latest_atomic;
  const unsigned *acquired; /* the counter of an atomic operation before a fence */
} thread_order;

static table_write *writes; /* of the running kernel */
static size_t write_count, write_capacity, first_write_of_block;
static thread_order threads[MAX_THREADS];
static const unsigned *acquired_by_a_thread, *acquired_by_the_block;

void note_kernel_start(void) { write_count = 0; }

void note_block_start(void) {
  first_write_of_block = write_count;
  memset(threads, 0, blockDim.x * sizeof *threads);
  acquired_by_a_thread = acquired_by_the_block = NULL;
}

void note_barrier(void) { acquired_by_the_block = acquired_by_a_thread; }

void note_fence(void) {
  for (size_t i = first_write_of_block; i < write_count; i++)
    writes[i].is_fenced |= writes[i].thread == threadIdx.x;
  thread_order *self = &threads[threadIdx.x];
  if (self->latest_atomic) acquired_by_a_thread = self->acquired = self->latest_atomic;
}

void note_atomic(const unsigned *counter) {
  note_access(counter, sizeof *counter, true);
  for (size_t i = first_write_of_block; i < write_count; i++)
    if (writes[i].thread == threadIdx.x && writes[i].is_fenced && !writes[i].released_by)
      writes[i].released_by = counter;
  threads[threadIdx.x].latest_atomic = counter;
}

static void remember_write(const char *start, const char *end) {
  if (write_count == write_capacity) {
    write_capacity = 2 * write_capacity + 1;
    table_write *grown = realloc(writes, write_capacity * sizeof *writes);
    if (!grown) abort();
    writes = grown;
  }
  writes[write_count++] = (table_write){start, end, .thread = threadIdx.x};
}

static void check_read(const char *start, const char *end) {
  for (size_t i = 0; i < first_write_of_block; i++) {
    if (writes[i].end <= start || end <= writes[i].start) continue;
    const unsigned *counter = writes[i].released_by;
    if (counter && (counter == acquired_by_the_block || counter == threads[threadIdx.x].acquired))
      continue;
    if (!faults.only_counts_races)
      violation("a block reads what another block wrote, with no fence %s",
                counter ? "between the reader's atomic operation and the read"
                        : "and atomic operation after the write");
    counters.races++;
  }
}

void note_table_access(const void *memory, size_t bytes, bool is_write) {
  const char *start = memory;
  note_access(memory, bytes, is_write);
  if (is_write) {
    remember_write(start, start + bytes);
    return;
  }
  /* Few reads are of words that this kernel wrote, and only those need the search. */
  const uint32_t now = packed_running_work();
  const word_history *last = history_of(start + bytes - 1);
  bool was_written = false;
  for (const word_history *word = history_of(start); word <= last; word++)
    was_written |= word->write == now;
  if (was_written) check_read(start, start + bytes);
}
