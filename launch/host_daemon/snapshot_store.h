/* The snapshots' files on one host. Each is a memfd of the daemon's, so it ends with the daemon
 * however that ends, and does not count against the size of /dev/shm. Ranks open the files through
 * links to /proc, which lie in a folder that only this user may enter. */
#pragma once

#include "core/halayrun_protocol.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef struct stored_file {
  char snapshot[SNAPSHOT_NAME_BYTES],
      name[64]; /* `snapshot` is empty while the file waits to be reused */
  int part, fd;
} stored_file;

typedef struct snapshot_store {
  char *folder;
  int own_part;
  stored_file *files;
  size_t count;
} snapshot_store;

/* Handles the number and the text of CREATE_SNAPSHOT_FILE. Creating a file again does nothing. */
bool store_create_file(snapshot_store *self, int part, const char *path);
/* The next snapshot reuses the files, since new pages would cost more than filling them does. */
void store_recycle(snapshot_store *self, const char *snapshot);
void store_drop_all_but(snapshot_store *self, const char *snapshot);
void store_set_restart_request(const snapshot_store *self, bool is_requested);

/* Handles MSG_SAVE_SNAPSHOT in a child process, which reports MSG_SAVE_ENDED. The snapshot goes
 * into the job's checkpoint folder, or else into the working directory. */
pid_t store_start_save(const snapshot_store *self, const char *snapshot);
