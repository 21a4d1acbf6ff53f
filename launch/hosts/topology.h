/* This host's cores and GPUs, and each rank's share of them. */
#ifndef HALAY_LAUNCH_HOSTS_TOPOLOGY_H
#define HALAY_LAUNCH_HOSTS_TOPOLOGY_H

#include <hwloc.h>
#include <stdbool.h>

enum { MAX_GPUS = 64, IDENTITY_BYTES = 128 };

/* Counts only what this process may use. */
typedef struct host_resources {
  int gpus, numa_nodes, cpus;
} host_resources;

typedef struct host_topology {
  host_resources resources;
  hwloc_topology_t hwloc;
  hwloc_obj_t
      gpu_ancestors[MAX_GPUS]; /* in CUDA's order: the socket, or the like, that each is on */
} host_topology;

bool topology_load(host_topology *result);
void topology_free(host_topology *self);

/* A list such as "0-7,16-23", which the caller frees. */
char *topology_cpus_of_rank(const host_topology *self, int local_rank, int local_size);

/* Of this process. The caller frees the list. */
bool bind_to_cpus(const char *list);
char *bound_cpus(void);

/* The same for two processes only if they are on one host. Has no spaces. */
void host_identity(char identity[IDENTITY_BYTES]);

#endif
