/* Measures latency and bandwidth between hosts, with the library's collectives on host memory. */
#pragma once

#include "launch/common/strings.h"

#include <halay/halay.h>

#define WARNING_MARK "  <-- "

/* The rank that has local rank 0 on its host. */
typedef struct local_root {
  int rank;
  const char *host;
} local_root;

/* Collective. Rank 0 prints the measurements, and adds slow hosts and links to `warnings`. */
void measure_network(halay_context *context, const local_root *local_roots, int hosts,
                     strlist *warnings);
