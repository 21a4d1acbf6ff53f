#include "runtime/checkpoint/snapshots/store_client.h"

#include "collectives/comm/call_check.h"
#include "core/halayrun_protocol.h"
#include "core/os/files.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { POLL_MS = 50 };
static const double seconds_until_killed = 0.5;

const char *store_client_path(void) { return getenv(SNAPSHOT_STORE_ENV); }

halay_status store_client_snapshot_path(uint64_t unique_id, int64_t step, char snapshot[PATH_MAX]) {
  char name[SNAPSHOT_NAME_BYTES];
  snprintf(name, sizeof name, "%016" PRIx64 "-step-%" PRId64, unique_id, step);
  return path_join(store_client_path(), name, snapshot);
}

bool store_client_has_restart_request(void) {
  char path[PATH_MAX];
  return path_join(store_client_path(), RESTART_REQUEST_FILE, path) == HALAY_OK &&
         path_exists(path);
}

/* The wait needs no deadline, because halayrun notices a silent host and a failed copy. */
static halay_status ask(communicator *comm, char kind, const char *text, char answer_kind) {
  int connection = daemon_send(kind, kind == CREATE_SNAPSHOT_FILE ? OWN_PART : 0, text);
  daemon_answer answer = DAEMON_IS_SILENT;
  while (answer == DAEMON_IS_SILENT && !comm_is_broken(comm))
    answer = daemon_await(connection, answer_kind, POLL_MS);
  if (connection >= 0) close(connection);
  if (answer == DAEMON_ANSWERED) return HALAY_OK;
  /* A closed connection usually means that the daemon is about to kill this rank, and an error
   * would only hide the cause. */
  if (answer == DAEMON_HAS_CLOSED) nap(seconds_until_killed);
  return FAIL(HALAY_ERROR_FILE, "halayrun's daemon has stopped taking snapshots from this rank");
}

static const char *within_store(const char *path) { return path + strlen(store_client_path()) + 1; }

halay_status store_client_write_file(communicator *comm, const char *snapshot, const char *name,
                                     const void *data, size_t bytes) {
  char path[PATH_MAX];
  TRY(path_join(snapshot, name, path));
  TRY(ask(comm, CREATE_SNAPSHOT_FILE, within_store(path), CREATE_SNAPSHOT_FILE));
  return file_overwrite(path, data, bytes);
}

halay_status store_client_complete(communicator *comm, const char *snapshot) {
  return ask(comm, SNAPSHOT_IS_WRITTEN, within_store(snapshot), SNAPSHOT_IS_WHOLE);
}

halay_status store_client_await_restart(communicator *comm) {
  fflush(NULL);
  TRY(share_status(comm, HALAY_OK));
  bool is_root = comm_topology_of(comm)->rank == 0;
  return share_status(comm,
                      is_root ? ask(comm, RANKS_AWAIT_RESTART, "", RANKS_MAY_GO_ON) : HALAY_OK);
}
