/* This host's cores and GPUs, and each rank's share of them. */
#ifndef HALAY_LAUNCH_MACHINE_H
#define HALAY_LAUNCH_MACHINE_H

#include <hwloc.h>
#include <stdbool.h>

enum { MAX_GPUS = 64, IDENTITY_BYTES = 128 };

/* Counts only what this process may use. */
typedef struct machine_size {
  int gpus, numa_nodes, cpus;
} machine_size;

typedef struct machine {
  machine_size size;
  hwloc_topology_t topology;
  hwloc_obj_t gpu_homes[MAX_GPUS]; /* in CUDA's order: the socket, or the like, that each is on */
} machine;

bool machine_survey(machine *result);
void machine_free(machine *self);

/* A list such as "0-7,16-23", which the caller frees. */
char *machine_share(const machine *self, int local_rank, int local_size);

/* Of this process. The caller frees the list. */
bool bind_to_cpus(const char *list);
char *bound_cpus(void);

/* The same for two processes only if they are on one host. Has no spaces. */
void machine_identity(char identity[IDENTITY_BYTES]);

/* A function of a library that need not be installed, or NULL. */
typedef void (*any_function)(void);
any_function find_function(const char *library, const char *name);

#endif
