#include "launch/host_daemon/spares.h"

#include "cli/errors.h"
#include "launch/common/process.h"

#include <fnmatch.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The spare overwrites this variable with HALAY_RANK, which /proc then shows as for any rank. */
#define SPARE_ENV "HALAYRUN_SPARE"

static bool make_command(const strlist *program, strlist *command) {
  size_t script = program->count > 1 && strcmp(program->items[1], "-u") == 0 ? 2 : 1;
  if (script >= program->count ||
      fnmatch("?(*/)python*([0-9.])", program->items[0], FNM_EXTMATCH) != 0 ||
      fnmatch("[!-]*.py", program->items[script], 0) != 0)
    return false;
  for (size_t i = 0; i < script; i++) STRLIST_ADD(command, program->items[i]);
  STRLIST_ADD(command, "-m", "halay._spare");
  strlist_extend(command, (const char *const *)program->items + script);
  return true;
}

void spares_start(spare_list *self, const strlist *program, const host_topology *topology,
                  int ranks) {
  strlist command = {0};
  if (ranks == 0 || !make_command(program, &command)) return;
  *self = (spare_list){allocate((size_t)ranks, sizeof *self->pids),
                       allocate((size_t)ranks, sizeof *self->socket_names), ranks};
  char *own_cpus = bound_cpus();
  setenv(SPARE_ENV, "waiting", 1);
  for (int i = 0; i < ranks; i++) {
    char *cpus = topology ? topology_cpus_of_rank(topology, i, ranks) : NULL;
    if (cpus) bind_to_cpus(cpus); /* The child inherits the binding. */
    free(cpus);
    int listener = local_socket_listen(self->socket_names[i]);
    self->pids[i] = process_start(command.items, listener, -1, -1, CHILD_PROGRAM);
    close(listener);
  }
  unsetenv(SPARE_ENV);
  if (topology) bind_to_cpus(own_cpus);
  free(own_cpus);
  strlist_clear(&command);
}

bool spares_note_exit(spare_list *self, pid_t process) {
  int i = 0;
  while (i < self->count && self->pids[i] != process) i++;
  if (i < self->count) self->pids[i] = 0;
  return i < self->count;
}

void spares_kill(spare_list *self) {
  for (int i = 0; i < self->count; i++)
    if (self->pids[i]) kill(self->pids[i], SIGKILL);
  spares_forget(self);
}

void spares_forget(spare_list *self) {
  free(self->pids);
  free(self->socket_names);
  *self = (spare_list){0};
}
