/* The messages between halayrun's processes. Each is one line with a fixed prefix, so that it
 * passes through any remote shell and can be told from what a login script prints. */
#pragma once

#include "core/halayrun_protocol.h"
#include "launch/common/queue.h"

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
  MSG_PREPARE = 's',          /* number: whether to bind ranks; text: the session name */
  MSG_START_MPI_DAEMON = 'd', /* text: COMMAND, or "[OPTION]... HOST COMMAND" from the ssh shim */
  MSG_SIGNAL = 'k', /* number: the signal to send to the ranks; also sent to a rank wrapper */
  MSG_STOP = 'x',

  /* From a host daemon to the supervisor. */
  MSG_HOST_READY = 'R', /* text: "VERSION GPUS NUMA_NODES CPUS SOCKET IDENTITY" */
  MSG_HOST_ERROR = 'T', /* text: why the host cannot go on */
  MSG_MPI_DAEMON_EXITED = 'D',
  MSG_HOST_GOT_SIGTERM = 'G',

  /* Between a rank wrapper and its host daemon. */
  MSG_REGISTER_RANK = 'h', /* number: the local rank; text: the local size */
  MSG_START_RANK = 'g',    /* text: the CPUs to bind to, if any */

  /* From a rank wrapper to the supervisor, through the host daemon. The number is the rank. */
  MSG_RANK_STARTED = 'S', /* text: the CPUs */
  MSG_STDOUT = 'O',
  MSG_STDERR = 'E',
  MSG_RANK_EXITED = 'X', /* text: the status from waitpid */

  /* From the library in a rank, through the host daemon too. The number is the rank. */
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
