/* The hosts of a job, as -H, a hostfile or Slurm lists them. */
#ifndef HALAY_LAUNCH_HOSTS_HOST_LIST_H
#define HALAY_LAUNCH_HOSTS_HOST_LIST_H

#include <stdbool.h>
#include <stddef.h>

enum { HOST_NAME_BYTES = 256, MAX_HOSTS = 4096, MAX_SLOTS = 4096 };
/* As a number of slots: one for each GPU, or else for each NUMA node. */
enum { SLOTS_AUTO = -1 };

typedef struct host_spec {
  char name[HOST_NAME_BYTES], user[HOST_NAME_BYTES]; /* the user may be empty */
  int slots;
  bool is_allocated;  /* by Slurm */
  int allocated_gpus; /* 0 if there are none, or Slurm was not asked */
} host_spec;

typedef struct host_list {
  host_spec *items;
  size_t count;
  bool has_repeats;
} host_list;

/* The name is [USER@]HOST. Naming a host again adds to its slots. On failure, halay_last_error()
 * has the reason. */
bool host_list_add(host_list *self, const char *name, int slots);

/* Hosts without a stated number share what the others leave of `ranks`. */
void host_list_divide_ranks(host_list *self, int ranks);

host_spec *host_list_find(const host_list *self, const char *name);
/* Whether the name is one of this machine's, without asking a name server. */
bool host_is_local(const host_spec *entry);

#endif
