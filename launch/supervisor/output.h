/* The supervisor's stdout and stderr. Lines wait in a queue, because a supervisor that blocked on a
 * slow reader could neither send heartbeats nor handle a signal. */
#pragma once

#include "launch/common/channel.h"
#include "launch/options/options.h"

typedef struct output {
  const options *opts;
  queue lines;
  int *rank_fds; /* each rank's stdout and stderr files, for --output-filename */
  int rank_count, rank_digits;
  bool is_pipe_closed; /* a write has failed with EPIPE */
  bool may_drop_lines; /* lines that cannot be written at once are dropped */
  int write_errno;     /* the errno of a line that could not be written, or 0 */
} output;

/* Queues a message of halayrun's own for stderr, with control characters escaped. */
__attribute__((format(printf, 2, 3))) void output_message(output *self, const char *format, ...);
void output_rank_line(output *self, const message *line);

/* Opens the files of --output-filename, for ranks that have none yet. */
bool output_open_files(output *self, int ranks);

/* Writes as much as it can without blocking. Returns the fd to wait for, or -1 when done. */
int output_flush(output *self);
bool output_is_full(const output *self);
