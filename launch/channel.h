/* The messages between halayrun's processes. Each is one line, so that they survive any remote
 * shell and can be told from what a login script prints. */
#ifndef HALAY_LAUNCH_CHANNEL_H
#define HALAY_LAUNCH_CHANNEL_H

#include "launch/queue.h"

/* The comments give each message's number, then its text. */
typedef enum message_kind {
  NOISE = 0, /* -, a line that is no message */
  BEAT = 'b',

  /* From the launcher to a keeper. */
  VARIABLE = 'v',  /* -, NAME=VALUE */
  ARGUMENT = 'a',  /* -, a word of the program; also from a keeper to a warden */
  FOLDER = 'f',    /* -, the working directory */
  INTERFACE = 'i', /* -, names of which the host must have one */
  PATIENCE = 'p',  /* seconds of silence after which to end the host's share of the job */
  SURVEY = 's',    /* whether to bind ranks, the job's name */
  DAEMON = 'd',    /* -, mpirun's command for this host; from the agent, "HOST COMMAND" */
  SIGNAL = 'k',    /* for the ranks */
  STOP = 'x',

  /* From a keeper to the launcher. */
  READY = 'R',   /* -, "VERSION GPUS NUMA_NODES CPUS SOCKET IDENTITY" */
  TROUBLE = 'T', /* -, why the host cannot go on */
  DAEMON_ENDED = 'D',

  /* Between a warden and its keeper. */
  HELLO = 'h', /* local rank, local size */
  GO = 'g',    /* -, the CPUs to bind to, if any */

  /* From a warden to the launcher, through the keeper. The number is the rank. */
  STARTED = 'S', /* "PID CPUS" */
  OUTPUT = 'O',
  ERRORS = 'E',
  ENDED = 'X' /* the status from waitpid */
} message_kind;

typedef struct message {
  message_kind kind;
  int number;
  char *text; /* ends with a NUL and may hold others; valid until the channel's next read */
  size_t bytes;
} message;

typedef struct channel {
  int from, to; /* -1 where there is none */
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
bool channel_take(channel *self, message *result);
void channel_close(channel *self);

#endif
