/* The messages between halayrun's processes. Each is one line, so that they survive any remote
 * shell and can be told from what a login script prints. */
#ifndef HALAY_LAUNCH_COMMON_CHANNEL_H
#define HALAY_LAUNCH_COMMON_CHANNEL_H

#include "launch/common/queue.h"

/* The comments give each message's number, then its text. */
typedef enum message_kind {
  MSG_PLAIN_LINE = 0, /* -, a line that is no message */
  MSG_HEARTBEAT = 'b',

  /* From the supervisor to a host daemon. */
  MSG_ENV_VAR = 'v',      /* -, NAME=VALUE */
  MSG_ARGUMENT = 'a',     /* -, a word of the program; also from a host daemon to a rank wrapper */
  MSG_WORKING_DIR = 'f',  /* -, the working directory */
  MSG_INTERFACES = 'i',   /* -, names of which the host must have one */
  MSG_HOST_TIMEOUT = 'p', /* seconds of silence after which to end the host's share of the job */
  MSG_PREPARE = 's',      /* whether to bind ranks, the job's name */
  MSG_START_MPI_DAEMON =
      'd',          /* -, mpirun's command for this host; from the ssh shim, "HOST COMMAND" */
  MSG_SIGNAL = 'k', /* for the ranks */
  MSG_STOP = 'x',

  /* From a host daemon to the supervisor. */
  MSG_HOST_READY = 'R', /* -, "VERSION GPUS NUMA_NODES CPUS SOCKET IDENTITY" */
  MSG_HOST_ERROR = 'T', /* -, why the host cannot go on */
  MSG_MPI_DAEMON_EXITED = 'D',

  /* Between a rank wrapper and its host daemon. */
  MSG_REGISTER_RANK = 'h', /* local rank, local size */
  MSG_START_RANK = 'g',    /* -, the CPUs to bind to, if any */

  /* From a rank wrapper to the supervisor, through the host daemon. The number is the rank. */
  MSG_RANK_STARTED = 'S', /* "PID CPUS" */
  MSG_STDOUT = 'O',
  MSG_STDERR = 'E',
  MSG_RANK_EXITED = 'X' /* the status from waitpid */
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

/* Both only queue the message. */
void channel_send(channel *self, message_kind kind, int number, const char *text);
void channel_send_bytes(channel *self, message_kind kind, int number, const char *data,
                        size_t bytes);

/* Both are false once the other side is gone. */
bool channel_write(channel *self);
bool channel_read(channel *self);

/* Takes a message that has been read whole, if there is one. */
bool channel_next_message(channel *self, message *result);
void channel_close(channel *self);

#endif
