/* Creating and destroying communicators. Every call here is collective. */
#pragma once

#include "collectives/comm/communicator.h"

/* Creates the global communicator from the options that say who the ranks are. Its topology has
 * only the rank and the size until comm_discover_topology. */
halay_status comm_create(const halay_options *given, const settings *chosen, communicator **comm);
halay_status comm_discover_topology(communicator *comm);

/* A split blocks with no deadline, so it must come straight after a call check on `parent`.
 * `members` are ranks of `parent`, in order, and the other ranks get NULL. One call can create
 * several subsets, if they share no rank. */
halay_status comm_create_subset(communicator *parent, const int *members, int count,
                                communicator **subset);
/* As comm_create_subset, with one subset for each host. */
halay_status comm_create_for_host(communicator *parent, communicator **subset);

/* A broken communicator stays allocated, because MPI may still write to it. */
void comm_destroy(communicator *comm);
