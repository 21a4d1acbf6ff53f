#include "launch/supervisor/elastic/snapshots.h"

#include "launch/supervisor/placement.h"

#include <stdlib.h>
#include <string.h>

static job_host *find_holder(const job *self, snapshot_stage stage, size_t part, part_state state) {
  for (size_t i = 0; i < self->host_count; i++) {
    job_host *host = &self->hosts[(part + i) % self->host_count];
    if (host->parts[stage][part] == state) return host;
  }
  return NULL;
}

/* Returns whether the host has the part. If not, this makes sure that a copy is under way. */
static bool bring_part(job *self, snapshot_stage stage, size_t part, job_host *to) {
  const job_host *from = find_holder(self, stage, part, PART_HELD);
  if (to->parts[stage][part] == PART_ABSENT && from) {
    char *text = format_string("%s %s", self->snapshots.names[stage], from->endpoint);
    channel_send(&to->daemon, MSG_COPY_PART, (int)part, text);
    free(text);
    to->parts[stage][part] = PART_ARRIVING;
  }
  return to->parts[stage][part] == PART_HELD;
}

/* A copy also fails when its source has died, so failures count only once that host would have been
 * found silent. A host that has only just been added is left out, and the job goes on. */
static void note_failed_copy(attempt *self, job_host *host, int part, const char *cause) {
  job *parent = self->job;
  parent->snapshots.failing_since = fmin(parent->snapshots.failing_since, parent->seconds);
  if (parent->seconds - parent->snapshots.failing_since <=
      2.0 * (double)parent->opts.host_timeout_seconds)
    return;
  char *reason = format_string(
      "cannot copy the snapshot of %s: %s; the hosts must allow TCP between them on all ports",
      parent->hosts[part].spec.name, cause);
  if (parent->opts.is_elastic && host->ranks == 0 &&
      !memchr(host->parts[WHOLE_SNAPSHOT], PART_HELD, parent->host_count)) {
    attempt_drop_host(self, host, reason);
  } else {
    self->is_final = true;
    attempt_fail(self, EXIT_FAILURE, "%s %s", host->spec.name, reason);
  }
  free(reason);
}

void snapshots_note_written(job *self, const char *name) {
  snapshots_forget_new(self);
  snprintf(self->snapshots.names[NEW_SNAPSHOT], SNAPSHOT_NAME_BYTES, "%s", name);
  for (size_t part = 0; part < self->host_count; part++)
    if (self->hosts[part].ranks > 0) self->hosts[part].parts[NEW_SNAPSHOT][part] = PART_HELD;
}

void snapshots_note_copy(attempt *self, job_host *host, message *msg) {
  const job *parent = self->job;
  const job_snapshots *all = &parent->snapshots;
  const char *name = strsep(&msg->text, " ");
  for (snapshot_stage stage = 0; stage < SNAPSHOT_STAGES; stage++) {
    if (strcmp(name, all->names[stage]) != 0 || (size_t)msg->number >= parent->host_count) continue;
    host->parts[stage][msg->number] = msg->kind == MSG_PART_COPIED ? PART_HELD : PART_ABSENT;
    if (msg->kind == MSG_COPY_FAILED) note_failed_copy(self, host, msg->number, msg->text);
  }
}

static int64_t step_of(const char *name) {
  return *name ? strtoll(strrchr(name, '-') + 1, NULL, 10) : -1;
}

static void accept_new_snapshot(attempt *self) {
  job *parent = self->job;
  job_snapshots *all = &parent->snapshots;
  if (step_of(all->names[NEW_SNAPSHOT]) > step_of(all->names[WHOLE_SNAPSHOT]))
    parent->failures_in_a_row = parent->kills_in_a_row = 0;
  attempt_send_to_hosts(self, MSG_SNAPSHOT_IS_WHOLE, 0, all->names[WHOLE_SNAPSHOT]);
  memcpy(all->names[WHOLE_SNAPSHOT], all->names[NEW_SNAPSHOT], sizeof all->names[0]);
  FOR_EACH_HOST (host, parent) {
    memcpy(host->parts[WHOLE_SNAPSHOT], host->parts[NEW_SNAPSHOT], parent->host_count);
    host->wrote_part = host->ranks > 0;
  }
  snapshots_forget_new(parent);
  *all->loss = '\0';
  all->is_loss_reported = false;
  /* By now the ranks are training, so the spares' imports hold up no recovery. */
  if (!self->has_spares && !parent->opts.has_no_spares)
    attempt_send_to_hosts(self, MSG_START_SPARES, 0, "");
  self->has_spares = true;
}

static job_host *find_buddy(const job *self, size_t part) {
  for (size_t i = 1; i < self->host_count; i++) {
    job_host *host = &self->hosts[(part + i) % self->host_count];
    if (usable_slots(host) > 0) return host;
  }
  return NULL;
}

void snapshots_copy_to_buddies(attempt *self) {
  job *parent = self->job;
  if (!*parent->snapshots.names[NEW_SNAPSHOT] || self->has_failed) return;
  bool is_whole = true;
  for (size_t part = 0; part < parent->host_count; part++) {
    job_host *buddy = parent->hosts[part].ranks > 0 ? find_buddy(parent, part) : NULL;
    if (buddy) is_whole &= bring_part(parent, NEW_SNAPSHOT, part, buddy);
  }
  /* A host that has ceased to be the buddy may still be writing, and its files would be reused. */
  for (size_t part = 0; is_whole && part < parent->host_count; part++)
    is_whole = !find_holder(parent, NEW_SNAPSHOT, part, PART_ARRIVING);
  if (is_whole) accept_new_snapshot(self);
}

void snapshots_forget_new(job *self) {
  *self->snapshots.names[NEW_SNAPSHOT] = '\0';
  self->snapshots.failing_since = INFINITY;
  FOR_EACH_HOST (host, self) memset(host->parts[NEW_SNAPSHOT], PART_ABSENT, self->host_count);
}

static bool give_up_if_lost(job *self) {
  job_snapshots *all = &self->snapshots;
  strlist owners = {0};
  for (size_t part = 0; part < self->host_count; part++)
    if (self->hosts[part].wrote_part && !find_holder(self, WHOLE_SNAPSHOT, part, PART_HELD) &&
        !find_holder(self, WHOLE_SNAPSHOT, part, PART_ARRIVING))
      strlist_add(&owners, "%s", self->hosts[part].spec.name);
  if (owners.count == 0) return false;
  char *names = strlist_join(&owners, ", ");
  snprintf(all->loss, sizeof all->loss,
           "the snapshot of step %lld is lost, since no host has the part that %s wrote",
           (long long)step_of(all->names[WHOLE_SNAPSHOT]), names);
  *all->names[WHOLE_SNAPSHOT] = '\0';
  free(names);
  strlist_clear(&owners);
  return true;
}

bool snapshots_copy_to_hosts(job *self, const job_host *only) {
  if (!*self->snapshots.names[WHOLE_SNAPSHOT] || give_up_if_lost(self)) return true;
  bool is_copied = true;
  FOR_EACH_HOST (host, self) {
    if (only ? host != only : usable_slots(host) == 0) continue;
    for (size_t part = 0; part < self->host_count; part++)
      if (self->hosts[part].wrote_part) is_copied &= bring_part(self, WHOLE_SNAPSHOT, part, host);
  }
  if (is_copied) self->snapshots.failing_since = INFINITY;
  return is_copied;
}
