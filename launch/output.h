/* The launcher's stdout and stderr. Lines wait in a queue, since a launcher that was blocked on a
 * slow reader could neither answer its keepers nor take a signal. */
#ifndef HALAY_LAUNCH_OUTPUT_H
#define HALAY_LAUNCH_OUTPUT_H

#include "launch/channel.h"
#include "launch/options.h"

typedef struct output {
  const options *given;
  queue lines;
  int *rank_files; /* two for each rank */
  int rank_count, rank_digits;
  bool is_broken;  /* whoever read stdout has left */
  bool is_hurried; /* lines that cannot be written at once are dropped */
  int lost_to;     /* the errno of a line that could not be written, or 0 */
} output;

/* A line of halayrun's own, on stderr, with control characters escaped. */
__attribute__((format(printf, 2, 3))) void output_say(output *self, const char *format, ...);
void output_rank_line(output *self, const message *line);

/* Opens the files of --output-filename, for ranks that have none yet. */
bool output_open_files(output *self, int ranks);

/* Writes what can be written without waiting. Returns the file to wait for, or -1. */
int output_flush(output *self);
bool output_is_full(const output *self);

#endif
