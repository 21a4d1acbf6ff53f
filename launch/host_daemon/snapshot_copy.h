/* Copies a part of a snapshot from one host daemon to another, over TCP.
 *
 * The listener only ever sends, and only to a peer that shows its key, which the supervisor passes
 * on. A daemon receives only from the peer that the supervisor names. Each end of a copy runs in a
 * child process, so that a slow or dead peer never holds up a daemon's heartbeat. */
#pragma once

#include "launch/common/channel.h"
#include "launch/host_daemon/snapshot_store.h"

#include <sys/types.h>

/* A key is 128 random bits in hexadecimal, with a NUL. */
enum { KEY_BYTES = 33 };

typedef struct snapshot_copier {
  const snapshot_store *store;
  int listener; /* -1 in a job that has only one host */
  int timeout_seconds;
  char key[KEY_BYTES];
  struct running_fetch *fetches;
  size_t fetch_count;
} snapshot_copier;

/* Returns the listener's endpoint as one word, which the caller frees, or NULL on failure. */
char *copier_listen(snapshot_copier *self, const char *interfaces);
/* Serves the peers that have connected. */
void copier_accept(const snapshot_copier *self);
/* Handles MSG_COPY_PART. The child reports MSG_PART_COPIED or MSG_COPY_FAILED. */
void copier_fetch(snapshot_copier *self, const message *msg);
/* Call this for each child that ends. It reports a fetch that was killed before it could report. */
void copier_note_exit(snapshot_copier *self, pid_t child, int status, channel *supervisor);
