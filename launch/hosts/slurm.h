/* The Slurm allocation that halayrun runs in, if any. */
#pragma once

#include "launch/common/strings.h"
#include "launch/hosts/host_list.h"

bool is_in_slurm(void);

/* Fills an empty list with the allocation's hosts, or else marks the listed hosts that are in the
 * allocation. With `counts_tasks`, a job that asked for tasks gets a slot for each task. */
bool slurm_find_hosts(host_list *list, bool counts_tasks);

/* Asks scontrol how many GPUs the job holds on each host. No environment variable can tell, because
 * the counts may differ between nodes, and salloc's shell runs on none of the nodes. */
bool slurm_find_gpus(host_list *list);

/* Adds an srun command that runs its arguments on the host, with all the job's resources there. */
void slurm_add_remote_shell(strlist *command, const host_spec *target);
