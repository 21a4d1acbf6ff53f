/* The hosts of a job, as -H, a hostfile or Slurm lists them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { HOST_NAME_BYTES = 256, MAX_HOSTS = 4096, MAX_SLOTS = 4096 };
/* A host with SLOTS_AUTO gets a slot for each GPU, or else for each NUMA node. */
enum { SLOTS_AUTO = -1 };

typedef struct host_spec {
  char name[HOST_NAME_BYTES], user[HOST_NAME_BYTES]; /* the user may be empty */
  int slots;
  bool is_allocated;  /* the host belongs to the Slurm allocation */
  int allocated_gpus; /* 0 if there are none, or Slurm was not asked */
} host_spec;

typedef struct host_list {
  host_spec *items;
  size_t count;
  bool has_repeats; /* a name appears more than once, and not always with a number of slots */
} host_list;

/* The name is [USER@]HOST. Naming a host again adds to its slots. On failure, halay_last_error()
 * has the reason. */
bool host_list_add(host_list *self, const char *name, int slots);

/* Divides the ranks that exceed the stated slots evenly among the hosts with SLOTS_AUTO. */
void host_list_divide_ranks(host_list *self, int ranks);

/* Gives the hosts with SLOTS_AUTO this many slots, unless it is 0. */
void host_list_set_default_slots(host_list *self, int slots);

host_spec *host_list_find(const host_list *self, const char *name);
/* Compares with this host's own names and addresses, and asks no name server. */
bool host_is_local(const host_spec *spec);
