/* This host's CPUs and GPUs, and the CPUs that each rank is bound to. */
#pragma once

#include <hwloc.h>
#include <stdbool.h>

enum { MAX_GPUS = 64 };

/* The counts include only what this process may use. */
typedef struct host_resources {
  int gpus, numa_nodes, cpus;
} host_resources;

typedef struct host_topology {
  host_resources resources;
  hwloc_topology_t hwloc;
  /* Each GPU's nearest hwloc object that has CPUs, such as a socket, in CUDA's order. */
  hwloc_obj_t gpu_ancestors[MAX_GPUS];
} host_topology;

bool topology_load(host_topology *result);
void topology_free(host_topology *self);

/* Returns a list such as "0-7,16-23", which the caller frees. */
char *topology_cpus_of_rank(const host_topology *self, int local_rank, int local_size);

/* These set and get this process's CPU affinity. The caller frees the returned list. */
bool bind_to_cpus(const char *list);
char *bound_cpus(void);
