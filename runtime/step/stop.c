#include "runtime/step/stop.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

/* A handler belongs to the process, so this count is not a context's. */
static atomic_uint signals;
static atomic_int listening_process;

static void count_signal(int number) {
  signals++;
  /* A forked child takes no step, and so would never act on the signal. */
  if (getpid() == listening_process) return;
  signal(number, SIG_DFL);
  raise(number);
}

void stop_listen_for_signal(stop_request *self) {
  self->listens_for_signal = true;
  self->signals_seen = signals;
  listening_process = getpid();
  struct sigaction action = {.sa_handler = count_signal, .sa_flags = SA_RESTART};
  sigaction(SIGUSR1, &action, NULL);
  sigaction(SIGTERM, &action, NULL);
}

bool stop_poll(stop_request *self) {
  unsigned count = signals;
  if (self->listens_for_signal && count != self->signals_seen)
    self->is_requested = self->has_had_signal = true;
  self->signals_seen = count;
  return self->is_requested;
}
