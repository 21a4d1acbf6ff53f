/* The Slurm allocation that halayrun runs in, if any. */
#ifndef HALAY_LAUNCH_SLURM_H
#define HALAY_LAUNCH_SLURM_H

#include "launch/hosts.h"
#include "launch/words.h"

bool is_in_slurm(void);

/* Fills an empty list with the allocation's hosts, or marks those of a given list that are in it.
 * The slots are the job's tasks, if it asked for any and `counts_tasks` is set. */
bool slurm_find_hosts(hosts *list, bool counts_tasks);

/* Asks Slurm's controller how many GPUs the job holds on each host. No variable says so: the counts
 * may differ from node to node, and salloc's shell is on none of the nodes. */
bool slurm_find_gpus(hosts *list);

/* The start of a command that runs on the host with all that the job has there. */
void slurm_add_remote_shell(words *command, const host *target);

#endif
