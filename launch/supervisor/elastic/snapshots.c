#include "launch/supervisor/elastic/snapshots.h"

#include "launch/supervisor/placement.h"

#include <stdlib.h>
#include <string.h>

static job_host *find_holder(const job *self, snapshot_age age, size_t part, part_state state) {
  for (size_t i = 0; i < self->host_count; i++) {
    job_host *host = &self->hosts[(part + i) % self->host_count];
    if (host->parts[age][part] == state) return host;
  }
  return NULL;
}

/* Returns whether the host has the part. If not, this makes sure that a copy is under way. */
static bool bring_part(job *self, snapshot_age age, size_t part, job_host *to) {
  const job_host *from = find_holder(self, age, part, PART_HELD);
  if (to->parts[age][part] == PART_ABSENT && from) {
    char *text = format_string("%s %s", self->snapshots.names[age], from->endpoint);
    channel_send(&to->daemon, MSG_COPY_PART, (int)part, text);
    free(text);
    to->parts[age][part] = PART_ARRIVING;
  }
  return to->parts[age][part] == PART_HELD;
}

/* A copy also fails when its source has died, so failures count only once that host would have been
 * found silent. */
static void note_failed_copy(attempt *self, const job_host *host, int part, const char *reason) {
  job *parent = self->job;
  parent->snapshots.failing_since = fmin(parent->snapshots.failing_since, parent->seconds);
  if (parent->seconds - parent->snapshots.failing_since <=
      2.0 * (double)parent->opts.host_timeout_seconds)
    return;
  self->is_final = true;
  attempt_fail(self, EXIT_FAILURE,
               "%s cannot copy the snapshot of %s: %s; the hosts must allow TCP between them on "
               "all ports",
               host->spec.name, parent->hosts[part].spec.name, reason);
}

void snapshots_note(attempt *self, job_host *host, message *msg) {
  job *parent = self->job;
  job_snapshots *all = &parent->snapshots;
  if (msg->kind == MSG_SNAPSHOT_IS_WRITTEN) {
    if (self->phase != PHASE_RUNNING) return;
    snapshots_forget_new(parent);
    all->are_taken = true;
    snprintf(all->names[NEW_SNAPSHOT], sizeof all->names[0], "%s", msg->text);
    for (size_t part = 0; part < parent->host_count; part++)
      if (parent->hosts[part].ranks > 0) parent->hosts[part].parts[NEW_SNAPSHOT][part] = PART_HELD;
    return;
  }
  const char *name = strsep(&msg->text, " ");
  for (snapshot_age age = 0; age < SNAPSHOT_AGES; age++) {
    if (strcmp(name, all->names[age]) != 0 || (size_t)msg->number >= parent->host_count) continue;
    host->parts[age][msg->number] = msg->kind == MSG_PART_COPIED ? PART_HELD : PART_ABSENT;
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
    parent->failures_in_a_row = 0;
  attempt_send_to_hosts(self, MSG_SNAPSHOT_IS_WHOLE, 0, all->names[WHOLE_SNAPSHOT]);
  memcpy(all->names[WHOLE_SNAPSHOT], all->names[NEW_SNAPSHOT], sizeof all->names[0]);
  FOR_EACH_HOST (host, parent) {
    memcpy(host->parts[WHOLE_SNAPSHOT], host->parts[NEW_SNAPSHOT], parent->host_count);
    host->wrote_part = host->ranks > 0;
  }
  snapshots_forget_new(parent);
  *all->loss = '\0';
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

bool snapshots_spread(job *self, job_host *also) {
  if (!*self->snapshots.names[WHOLE_SNAPSHOT] || give_up_if_lost(self)) return true;
  bool is_spread = true;
  FOR_EACH_HOST (host, self) {
    for (size_t part = 0; (usable_slots(host) > 0 || host == also) && part < self->host_count;
         part++)
      if (self->hosts[part].wrote_part) is_spread &= bring_part(self, WHOLE_SNAPSHOT, part, host);
  }
  if (is_spread) self->snapshots.failing_since = INFINITY;
  return is_spread;
}
