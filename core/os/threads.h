#pragma once

#include <pthread.h>
#include <signal.h>

/* pthread_create for a thread that blocks every signal, so that the host program's handlers run on
 * its own threads. */
static inline int start_thread_without_signals(pthread_t *thread, void *(*run)(void *),
                                               void *argument) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  int error = pthread_create(thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  return error;
}
