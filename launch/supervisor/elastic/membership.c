#include "launch/supervisor/elastic/membership.h"

#include "cli/errors.h"
#include "launch/supervisor/placement.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

static const double seconds_between_discoveries = 1;

void membership_set_hosts(job *self, const host_list *list) {
  FOR_EACH_HOST (host, self) {
    if (!host_list_find(list, host->spec.name)) host->spec.slots = 0;
  }
  for (const host_spec *spec = list->items; spec < list->items + list->count; spec++) {
    job_host *host = self->hosts;
    while (host < self->hosts + self->host_count && strcasecmp(host->spec.name, spec->name) != 0)
      host++;
    if (host == self->hosts + MAX_HOSTS) return;
    if (host == self->hosts + self->host_count) job_host_init(&self->hosts[self->host_count++]);
    host->spec = *spec;
  }
}

void membership_connect(job *self) {
  FOR_EACH_HOST (host, self) {
    bool is_wanted = host->spec.slots != 0 || !self->opts.discovery_script;
    if (host->state != HOST_CLOSED || !is_wanted || self->seconds < host->usable_at) continue;
    strlist command = {0};
    host_daemon_command(&self->opts, &host->spec, &command);
    job_show_command(self, &command);
    job_host_connect(host, &command, &self->opts);
    strlist_clear(&command);
    bool has_peers = self->host_count > 1 || self->opts.discovery_script;
    if (options_keep_snapshots(&self->opts))
      channel_send(&host->daemon, MSG_KEEP_SNAPSHOTS, (int)(host - self->hosts),
                   has_peers ? "peers" : "");
    channel_send(&host->daemon, MSG_PREPARE, !self->opts.is_unbound, self->name);
  }
}

/* A script that fails, as when a cloud's API is down, says nothing about the hosts. */
void membership_end_discovery(job *self, int status) {
  host_list list = {0};
  bool has_list = discovery_finish(&self->discovery, status, &list);
  if (!has_list && !self->has_discovery_failed)
    output_message(&self->output, "%s; keeping the hosts as they are", halay_last_error());
  self->has_discovery_failed = !has_list;
  self->discovery_changed_at = self->seconds;
  host_list_set_default_slots(&list, (int)self->opts.slots_per_host);
  if (has_list) membership_set_hosts(self, &list);
  free(list.items);
}

static void follow_discovery(job *self) {
  double seconds = self->seconds - self->discovery_changed_at;
  if (self->discovery.script && seconds > self->opts.start_timeout_seconds)
    kill(-self->discovery.script, SIGKILL);
  if (self->discovery.script || seconds < seconds_between_discoveries) return;
  discovery_start(&self->discovery, self->opts.discovery_script);
  self->discovery_changed_at = self->seconds;
}

static void request_restart(attempt *self, const strlist *changes) {
  char *text = strlist_join(changes, ", ");
  snprintf(self->planned_change, sizeof self->planned_change, "%s", text);
  free(text);
  attempt_send_to_hosts(self, MSG_REQUEST_RESTART, 0, "");
}

/* A program that takes no snapshots can only be asked to save and exit. */
static void follow_withdrawals(attempt *self) {
  strlist changes = {0};
  FOR_EACH_HOST (host, self->job) {
    int slots = usable_slots(host);
    if (host->ranks <= slots) continue;
    if (slots > 0)
      strlist_add(&changes, "%d slot(s) of %s were withdrawn", host->ranks - slots,
                  host->spec.name);
    else
      strlist_add(&changes, "%s was withdrawn%s", host->spec.name,
                  host->is_leaving ? " by SIGTERM" : "");
  }
  if (changes.count == 0) return;
  self->withdrawn_at = self->job->seconds;
  request_restart(self, &changes);
  strlist_clear(&changes);
  if (self->job->snapshots.are_taken) return;
  output_message(&self->job->output, "%s", self->planned_change);
  if (self->started_ranks < self->ranks)
    attempt_end_as_planned(self);
  else
    attempt_request_stop(self, SIGTERM);
}

static void follow_additions(attempt *self) {
  const job *parent = self->job;
  if (parent->restarts == parent->opts.max_restarts || self->ranks == parent->opts.max_ranks)
    return;
  strlist changes = {0};
  FOR_EACH_HOST (host, parent) {
    int added = usable_slots(host) - host->ranks;
    if (added > 0 && host->ranks == 0) strlist_add(&changes, "%s was added", host->spec.name);
    if (added > 0 && host->ranks > 0)
      strlist_add(&changes, "%d slot(s) of %s were added", added, host->spec.name);
  }
  if (changes.count > 0) request_restart(self, &changes);
  strlist_clear(&changes);
}

/* A withdrawn host has parts of the snapshot, so it stays connected until the next attempt runs. */
static void release_withdrawn_hosts(job *self) {
  FOR_EACH_HOST (host, self) {
    if (host->state != HOST_READY || host->ranks > 0) continue;
    if (host->is_leaving || (host->spec.slots == 0 && self->opts.discovery_script))
      job_host_close(host);
  }
}

void membership_follow(attempt *self) {
  job *parent = self->job;
  if (!parent->opts.is_elastic || parent->is_stop_requested || self->has_failed) return;
  if (parent->opts.discovery_script) follow_discovery(parent);
  membership_connect(parent);
  /* A host that outlives its notice may be the one that a waiting job needs. */
  FOR_EACH_HOST (host, parent)
    host->is_leaving &= host->ranks > 0 || parent->seconds < host->usable_at;
  if (self->phase != PHASE_RUNNING) return;
  release_withdrawn_hosts(parent);
  if (self->withdrawn_at == INFINITY) follow_withdrawals(self);
  if (!*self->planned_change) follow_additions(self);
}
