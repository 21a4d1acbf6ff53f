/* The Slurm allocation that halayrun runs in, if any. */
#ifndef HALAY_LAUNCH_HOSTS_SLURM_H
#define HALAY_LAUNCH_HOSTS_SLURM_H

#include "launch/common/strings.h"
#include "launch/hosts/host_list.h"

bool is_in_slurm(void);

/* Fills an empty list with the allocation's hosts, or marks those of a given list that are in it.
 * The slots are the job's tasks, if it asked for any and `counts_tasks` is set. */
bool slurm_find_hosts(host_list *list, bool counts_tasks);

/* Asks Slurm's controller how many GPUs the job holds on each host. No variable says so: the counts
 * may differ from node to node, and salloc's shell is on none of the nodes. */
bool slurm_find_gpus(host_list *list);

/* The start of a command that runs on the host with all that the job has there. */
void slurm_add_remote_shell(strlist *command, const host_spec *target);

#endif
