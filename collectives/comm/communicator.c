#include "collectives/comm/communicator.h"

enum { MAX_RANKS_WITHOUT_RELAYS = 8 };

bool comm_is_relayed(const communicator *comm) {
  return comm->topology.size > MAX_RANKS_WITHOUT_RELAYS;
}

int comm_global_rank(const communicator *comm, int rank) {
  return comm->members ? comm->members[rank] : rank;
}

const char *comm_host_name(const communicator *comm, int rank) {
  return comm->global->host_names[comm_global_rank(comm, rank)];
}

last_seen_op *comm_last_seen_op(communicator *comm, int rank) {
  return &comm->global->last_seen_ops[comm_global_rank(comm, rank)];
}
