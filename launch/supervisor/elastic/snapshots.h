/* Tracks which host has which part of a snapshot, and has the host daemons copy parts.
 *
 * A part is what one host's ranks have written, and has that host's index. A new snapshot is whole
 * once each part is also on its buddy, the next host in the list. Only then is the one before
 * dropped. Before a restart every host gets every part, so that ranks load from their own host. */
#pragma once

#include "launch/supervisor/attempt.h"

/* Handles MSG_SNAPSHOT_IS_WRITTEN. */
void snapshots_note_written(job *self, const char *name);
/* Handles MSG_PART_COPIED and MSG_COPY_FAILED. */
void snapshots_note_copy(attempt *self, job_host *host, message *msg);
/* While the ranks run, after each event. */
void snapshots_copy_to_buddies(attempt *self);
/* Call this once an attempt's ranks have ended. */
void snapshots_forget_new(job *self);

/* Between attempts, after each event. Returns whether the host `only`, or for NULL every usable
 * host, has the whole snapshot, or there is none. If a part is on no host, this gives up the
 * snapshot and describes the loss. */
bool snapshots_copy_to_hosts(job *self, const job_host *only);
