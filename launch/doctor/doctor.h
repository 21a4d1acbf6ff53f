/* The job that --doctor runs. Rank 0 prints what the ranks find. */
#ifndef HALAY_LAUNCH_DOCTOR_DOCTOR_H
#define HALAY_LAUNCH_DOCTOR_DOCTOR_H

#include "launch/common/strings.h"

#include <halay/halay.h>

#define WARNING_MARK "  <-- "

/* A host, by the first of its ranks. */
typedef struct local_root {
  int rank;
  const char *host;
} local_root;

/* Collective. Measures links between the hosts. On rank 0, prints them and adds to `findings`. */
void measure_network(halay_context *context, const local_root *local_roots, int hosts,
                     strlist *warnings);

#endif
