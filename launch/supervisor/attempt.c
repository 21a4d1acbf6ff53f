#include "launch/supervisor/attempt.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void attempt_fail(attempt *self, int exit_code, const char *format, ...) {
  if (self->has_failed) return;
  self->has_failed = true;
  self->exit_code = exit_code;
  char text[2048];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  output_message(&self->job->output, "%s", text);
}

void attempt_send_to_hosts(attempt *self, message_kind kind, int number) {
  for (job_host *host = self->hosts; host < self->hosts + self->host_count; host++)
    if (host->state != HOST_CLOSED) channel_send(&host->daemon, kind, number, "");
}

void attempt_drop_host(attempt *self, job_host *host, const char *reason) {
  const char *name = host->spec->name;
  if (self->phase == PHASE_CONNECTING)
    output_message(&self->job->output, "cannot use %s: %s", name, reason);
  else if (self->phase == PHASE_RUNNING && host->ranks > 0)
    attempt_fail(self, EXIT_FAILURE, "lost %s: %s", name, reason);
  job_host_close(host);
}
