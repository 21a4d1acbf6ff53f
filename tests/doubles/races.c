/* Finds work on two streams that touches the same bytes with no wait between them, whichever ran
 * first. Each word of GPU memory remembers its latest write, and its latest reads on two streams.
 */
#include "tests/doubles/inside.h"

#include <string.h>

enum { POSITION_BITS = 26 };

static bool came_before(uint32_t stamp) {
  ticket earlier = {(int)(stamp >> POSITION_BITS), stamp & ((1U << POSITION_BITS) - 1)};
  return stamp == 0 || earlier.stream == running_work.stream || running_work_follows(earlier);
}

static bool is_race(word_history *word, uint32_t now, bool is_write) {
  bool reads_came_before = came_before(word->reads[0]) && came_before(word->reads[1]);
  if (!came_before(word->write) || (is_write && !reads_came_before)) return true;
  if (is_write)
    *word = (word_history){.write = now};
  else
    word->reads[!came_before(word->reads[0])] = now;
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
  uint32_t now = (uint32_t)running_work.stream << POSITION_BITS | (uint32_t)running_work.position;
  for (word_history *word = first; word <= last;) {
    word_history before = *word;
    if (is_race(word, now, is_write)) {
      report_race(is_write);
      return;
    }
    /* Neighbours mostly share a history, and so the verdict. */
    word_history after = *word++;
    while (word <= last && memcmp(word, &before, sizeof before) == 0) *word++ = after;
  }
}
