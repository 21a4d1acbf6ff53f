#include "runtime/step/stop_signal.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_uint signals;

static void count_signal(int number) {
  (void)number;
  signals++;
}

void stop_signal_listen(void) {
  struct sigaction action = {.sa_handler = count_signal, .sa_flags = SA_RESTART};
  sigaction(SIGUSR1, &action, NULL);
}

bool stop_signal_has_come(unsigned *seen) {
  unsigned before = *seen;
  *seen = signals;
  return *seen != before;
}
