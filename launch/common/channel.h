/* The messages between halayrun's processes. Each is one line with a fixed prefix, so that it
 * passes through any remote shell and can be told from what a login script prints. */
#pragma once

#include "core/halayrun_protocol.h"
#include "launch/common/queue.h"

#include <stdio.h>

/* A message carries a number and a text. Each comment gives those that are used. */
typedef enum message_kind {
  MSG_PLAIN_LINE = 0, /* text: a line that lacks the prefix */
  MSG_HEARTBEAT = 'b',

  /* From the supervisor to a host daemon. */
  MSG_ENV_VAR = 'v',          /* text: NAME=VALUE */
  MSG_ARGUMENT = 'a',         /* text: one of the program's argv; also sent to a rank wrapper */
  MSG_WORKING_DIR = 'f',      /* text: the path */
  MSG_INTERFACES = 'i',       /* text: network interfaces, of which the host must have one */
  MSG_HOST_TIMEOUT = 'p',     /* number: seconds of silence before the daemon ends its ranks */
  MSG_PREPARE = 's',          /* number: whether to bind ranks; text: the job's name */
  MSG_START_MPI_DAEMON = 'd', /* text: COMMAND, or "[OPTION]... HOST COMMAND" from the ssh shim */
  MSG_SIGNAL = 'k', /* number: the signal to send to the ranks; also sent to a rank wrapper */
  MSG_KEEP_SNAPSHOTS = 'm', /* number: the host's part; text: empty if the job has one host */
  MSG_BEGIN_ATTEMPT = 'n',  /* number: the host's ranks; text: the session name */
  MSG_END_ATTEMPT = 'e', /* number: whether to kill the ranks at once; text: the whole snapshot */
  MSG_STOP = 'x',
  MSG_COPY_PART = 'c', /* number: the part; text: "SNAPSHOT ENDPOINT" of a host that has it */
  MSG_REQUEST_RESTART = 'r',
  MSG_START_SPARES = 'y',
  MSG_SAVE_SNAPSHOT = 'z', /* text: the snapshot */
  /* The daemon passes these two on to the library. */
  MSG_SNAPSHOT_IS_WHOLE = SNAPSHOT_IS_WHOLE, /* text: the snapshot that it replaces */
  MSG_RANKS_MAY_GO_ON = RANKS_MAY_GO_ON,

  /* From a host daemon to the supervisor. */
  MSG_HOST_READY = 'R', /* text: "VERSION GPUS NUMA_NODES CPUS SOCKET ENDPOINT IDENTITY" */
  MSG_HOST_ERROR = 'T', /* text: why the host cannot go on */
  MSG_MPI_DAEMON_EXITED = 'D',
  MSG_HOST_GOT_SIGTERM = 'G',
  MSG_ATTEMPT_ENDED = 'N',
  MSG_PART_COPIED = 'P', /* number: the part; text: the snapshot */
  MSG_COPY_FAILED = 'F', /* number: the part; text: "SNAPSHOT REASON" */
  MSG_SAVE_ENDED = 'Z',  /* number: whether the disk has the run; text: what to tell the user */

  /* From mpirun's reaper to the supervisor. */
  MSG_MPIRUN_EXITED = 'M', /* number: the status from waitpid */

  /* Between a rank wrapper and its host daemon. */
  MSG_REGISTER_RANK = 'h', /* number: the local rank; text: the local size */
  MSG_USE_SPARE = 'u',     /* number: the spare's pid; text: its socket */
  MSG_START_RANK = 'g',    /* number: the host timeout; text: the CPUs to bind to, if any */
  MSG_SPARE_EXITED = 'q',  /* number: the pid; text: the status from waitpid */

  /* From a rank wrapper to the supervisor, through the host daemon. The number is the rank. */
  MSG_RANK_STARTED = 'S', /* text: the CPUs */
  MSG_STDOUT = 'O',
  MSG_STDERR = 'E',
  MSG_RANK_EXITED = 'X',     /* text: the status from waitpid */
  MSG_RANK_IS_STOPPED = 'K', /* SIGSTOP has held the program for the host timeout */

  /* From the library in a rank; see core/halayrun_protocol.h. */
  MSG_CREATE_SNAPSHOT_FILE = CREATE_SNAPSHOT_FILE,
  MSG_RANKS_BEGIN_TRAINING = RANKS_BEGIN_TRAINING,
  MSG_SNAPSHOT_IS_WRITTEN = SNAPSHOT_IS_WRITTEN,
  MSG_RANKS_AWAIT_RESTART = RANKS_AWAIT_RESTART,
  MSG_RANK_STARTS_MPI = RANK_STARTS_MPI,
  MSG_RANK_HAS_STARTED_MPI = RANK_HAS_STARTED_MPI
} message_kind;

typedef struct message {
  message_kind kind;
  int number;
  char *text; /* ends with a NUL and may hold others; valid until the channel's next read */
  size_t bytes;
} message;

typedef struct channel {
  int read_fd, write_fd; /* -1 where there is none */
  queue inbox, outbox;
} channel;

/* Both only queue the message, and channel_write sends it. */
void channel_send(channel *self, message_kind kind, int number, const char *text);
void channel_send_bytes(channel *self, message_kind kind, int number, const char *data,
                        size_t bytes);

/* Both return false once the other end has closed. */
bool channel_write(channel *self);
bool channel_read(channel *self);

/* Returns false if the inbox holds no complete message. */
bool channel_next_message(channel *self, message *result);
void channel_close(channel *self);
