/* How an optimizer's tensors and state are laid out in memory and shared among the ranks. */
#pragma once

#include "runtime/sharding/section.h"
#include "runtime/sharding/strategy.h"

typedef struct shard_layout {
  /* From halay_optimizer_options. */
  sharding_strategy strategy; /* the first commit replaces STRATEGY_AUTO */
  bool reproducible, borrows_gradients;
  halay_compression compression;
  size_t bucket_bytes;

  state_holders holders;
  plan plan;
  list sections;
  double committed_bytes; /* what this rank needs for the committed tensors */

  /* The program has written weights, state or update counts that the ranks have yet to compare. */
  bool needs_replica_check;
  bool is_all_written; /* as if every tensor had is_written */
} shard_layout;
