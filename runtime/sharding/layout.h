/* How an optimizer's tensors and state are laid out in memory and shared among the ranks. */
#pragma once

#include "runtime/sharding/section.h"

typedef struct shard_layout {
  /* From halay_optimizer_options. */
  bool replicated, reproducible, borrows_gradients;
  halay_compression compression;
  size_t bucket_bytes;

  plan plan;
  list sections;
  double committed_bytes; /* what this rank needs for the committed tensors */

  /* The program has written weights, state or update counts that the ranks have yet to compare. */
  bool needs_replica_check;
  bool is_all_written; /* as if every tensor had is_written */
} shard_layout;
