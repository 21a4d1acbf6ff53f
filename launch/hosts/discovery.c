#include "launch/hosts/discovery.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/hosts/hostfile.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define ORIGIN "--host-discovery-script"

void discovery_start(discovery *self, const char *command) {
  self->output = memfd_create("hosts", MFD_CLOEXEC);
  self->errors = memfd_create("errors", MFD_CLOEXEC);
  if (self->output < 0 || self->errors < 0) die_errno("make a file in memory");
  /* A path may have spaces in it, so only what names no program goes through a shell. */
  char *through_shell[] = {"/bin/sh", "-c", (char *)command, NULL};
  bool is_path = strchr(command, '/') && access(command, X_OK) == 0;
  self->script = process_start(through_shell + (is_path ? 2 : 0), -1, self->output, self->errors,
                               CHILD_PROGRAM);
}

bool discovery_finish(discovery *self, int status, host_list *hosts) {
  char errors[512] = "";
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", self->output);
  bool has_errors = pread(self->errors, errors, sizeof errors - 1, 0) > 0;
  bool ok = status == 0 ? hostfile_read_any(hosts, path, ORIGIN)
                        : fail(ORIGIN " %s%s%.*s", describe_exit(status), has_errors ? ": " : "",
                               (int)strcspn(errors, "\n"), errors);
  close(self->output);
  close(self->errors);
  self->script = 0;
  return ok;
}

bool discovery_run(const char *command, double timeout_seconds, host_list *hosts) {
  discovery self;
  int status = 0;
  signal(SIGCHLD, SIG_DFL); /* An ignored SIGCHLD would discard the status. */
  discovery_start(&self, command);
  stopwatch watch = stopwatch_start();
  for (double seconds = 0; waitpid(self.script, &status, WNOHANG) == 0; usleep(2000)) {
    if ((seconds += unsuspended_lap(&watch)) < timeout_seconds) continue;
    kill(-self.script, SIGKILL);
    return fail(ORIGIN " did not end within %g s (--start-timeout)", timeout_seconds);
  }
  return discovery_finish(&self, status, hosts);
}
