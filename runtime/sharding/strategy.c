#include "runtime/sharding/strategy.h"

const char *const strategy_names[STRATEGIES] = {"auto", "sharded", "hybrid", "replicated"};

state_holders holders_for(sharding_strategy chosen, const comm_topology *topology, int rank) {
  int ranks = topology->size;
  bool is_hybrid = chosen == STRATEGY_HYBRID;
  if (chosen == STRATEGY_REPLICATED || (is_hybrid && topology->host_count == ranks))
    return (state_holders){1, {0, ranks}, false};
  if (!is_hybrid || topology->host_count == 1)
    return (state_holders){ranks, {rank, rank + 1}, false};
  int count = host_size(topology, topology->hosts[rank]);
  shard_range held = {first_shard_of(topology->local_ranks[rank], count, ranks),
                      first_shard_of(topology->local_ranks[rank] + 1, count, ranks)};
  return (state_holders){count, held, true};
}

bool holds_same_copy(state_holders own, const comm_topology *topology, int peer) {
  if (own.shards_within_host) return topology->hosts[peer] == topology->hosts[topology->rank];
  return own.count > 1 || peer == topology->rank;
}
