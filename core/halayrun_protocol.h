/* What the library and halayrun both know, so that a rank can talk to its host daemon.
 * launch/common/channel.h has the format of a message. */
#pragma once

#include <stdbool.h>
#include <sys/un.h>

#define RANK_ENV "HALAY_RANK"
/* This variable has the name of the host daemon's socket. */
#define HOST_DAEMON_SOCKET_ENV "HALAYRUN_HOST_DAEMON_SOCKET"
#define MESSAGE_PREFIX "halayrun~"

/* A job that may be restarted has a snapshot store, at the same path on every host. A snapshot is
 * a folder there, in a checkpoint's format, whose name is "ID-step-STEP". */
#define SNAPSHOT_STORE_ENV "HALAYRUN_SNAPSHOT_STORE"
/* This variable has the path of the snapshot to resume from. */
#define SNAPSHOT_ENV "HALAYRUN_SNAPSHOT"
/* If the latest snapshot was lost with its hosts, this variable describes the loss. */
#define LOST_SNAPSHOT_ENV "HALAYRUN_LOST_SNAPSHOT"
/* While the store has a file of this name, the ranks are to take a snapshot, and then wait for
 * halayrun to kill them. */
#define RESTART_REQUEST_FILE "restart"
/* A snapshot's file of this name has the path that the snapshot would have as a checkpoint. */
#define CHECKPOINT_PATH_FILE "checkpoint-path"

enum {
  /* MPI cannot say which rank keeps MPI_Init waiting, but halayrun can tell from these messages. */
  RANK_STARTS_MPI = 'I', /* text: the rank's "WARNING_SECONDS TIMEOUT_SECONDS" */
  RANK_HAS_STARTED_MPI = 'J',

  /* The daemon answers this with a message of the same kind. */
  CREATE_SNAPSHOT_FILE = 'C', /* number: the part, or OWN_PART; text: "SNAPSHOT/FILE" */

  /* Rank 0 sends these for all ranks. The text is a snapshot's name, or the step to go on from. */
  RANKS_BEGIN_TRAINING = 'B',
  SNAPSHOT_IS_WRITTEN = 'W', /* SNAPSHOT_IS_WHOLE follows once the buddies have their copies */
  RANKS_AWAIT_RESTART = 'A', /* RANKS_MAY_GO_ON follows only if the job will not be restarted */
  SNAPSHOT_IS_WHOLE = 'w',
  RANKS_MAY_GO_ON = 'o'
};

/* A part of a snapshot is the files that one host's ranks have written. */
enum { OWN_PART = -1, SNAPSHOT_NAME_BYTES = 48 };

/* The name is an abstract one, so the socket leaves no file. */
struct sockaddr_un local_socket_address(const char *name);

/* Sends one message to this host's daemon. The text must need no escaping. Returns the connection,
 * which the caller closes, or -1 if there is no daemon. */
int daemon_send(char kind, int number, const char *text);
/* As daemon_send, for a message that has no answer. */
bool daemon_tell(char kind, int number, const char *text);

typedef enum daemon_answer { DAEMON_ANSWERED, DAEMON_IS_SILENT, DAEMON_HAS_CLOSED } daemon_answer;
/* Waits for a message of this kind, and skips any others. */
daemon_answer daemon_await(int connection, char kind, int timeout_ms);
