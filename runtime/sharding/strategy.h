/* A strategy says which ranks keep a copy of the optimizer state. Under every strategy, a bucket
 * has one shard for each rank, and that rank, its owner, sums the shard's gradients. A rank holds a
 * shard if it keeps the shard's state and updates its weights. */
#pragma once

#include "runtime/context.h"

typedef enum sharding_strategy {
  STRATEGY_AUTO,
  STRATEGY_SHARDED,
  STRATEGY_HYBRID,
  STRATEGY_REPLICATED,
  STRATEGIES
} sharding_strategy;

extern const char *const strategy_names[STRATEGIES];

/* Shards are numbered by their owners' ranks. */
typedef struct shard_range {
  int first, end;
} shard_range;

/* The ranks that together hold one copy of the state: all ranks, one host's, or this rank alone. */
typedef struct state_holders {
  int count;
  shard_range held; /* by the holder that this struct was made for */
  /* The job has several hosts, each with its own copy, and some host has several ranks. Only then
   * can a rank own a shard that it does not hold. */
  bool shards_within_host;
} state_holders;

/* Describes the copy of the state that `rank` holds a part of. `chosen` is not STRATEGY_AUTO. */
state_holders holders_for(sharding_strategy chosen, const comm_topology *topology, int rank);
/* Whether `peer` is among this rank's holders. */
bool holds_same_copy(state_holders own, const comm_topology *topology, int peer);

/* When `count` ranks divide the shards among them, each takes a run that starts here. */
static inline int first_shard_of(int rank, int count, int shards) {
  return (int)((int64_t)rank * shards / count);
}
