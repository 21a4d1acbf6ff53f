/* The job that --doctor runs. Rank 0 prints what the ranks find. */
#ifndef HALAY_LAUNCH_DOCTOR_H
#define HALAY_LAUNCH_DOCTOR_H

#include "launch/words.h"

#include <halay/halay.h>

#define ODD_MARK "  <-- "

/* A host, by the first of its ranks. */
typedef struct delegate {
  int rank;
  const char *host;
} delegate;

/* Collective. Measures links between the hosts. On rank 0, prints them and adds to `findings`. */
void examine_links(halay_context *context, const delegate *delegates, int hosts, words *findings);

#endif
