#include "launch/supervisor/final_save.h"

#include "launch/supervisor/elastic/snapshots.h"
#include "launch/supervisor/events.h"

static void save_on(attempt *idle, job_host *host) {
  job *self = idle->job;
  const char *name = self->snapshots.names[WHOLE_SNAPSHOT];
  if (self->is_snapshot_saved) return;
  while (host->state == HOST_READY && !idle->has_failed && !snapshots_copy_to_hosts(self, host))
    events_poll(idle);
  if (host->state != HOST_READY || idle->has_failed || !*name) return;
  channel_send(&host->daemon, MSG_SAVE_SNAPSHOT, 0, name);
  self->is_saving_snapshot = true;
  while (self->is_saving_snapshot && host->state == HOST_READY && !idle->has_failed)
    events_poll(idle);
}

/* The user looks for the files on halayrun's host, which is also the likeliest to last. */
void final_save(job *self) {
  attempt idle = attempt_new(self);
  idle.phase = PHASE_STOPPING;
  self->is_stop_requested = true;
  FOR_EACH_HOST (host, self) {
    if (host->is_local) save_on(&idle, host);
  }
  FOR_EACH_HOST (host, self) {
    if (!host->is_local) save_on(&idle, host);
  }
  if (idle.has_failed) output_message(&self->output, "the snapshot was not saved: %s", idle.reason);
  if (*self->snapshots.loss && !self->snapshots.is_loss_reported)
    output_message(&self->output, "%s", self->snapshots.loss);
}
