/* Estimates the memory that a model needs on this rank, before a commit allocates it. */
#pragma once

#include "runtime/optimizer.h"

/* The bytes for all the tensors, committed or not. */
double footprint_bytes(const halay_optimizer *optimizer, sharding_strategy chosen);
/* Fails if the model does not fit in the memory of a host with no GPU. */
halay_status footprint_check(const halay_optimizer *optimizer);
/* Whether this rank can spare what the strategy "hybrid" needs beyond "sharded". */
bool footprint_allows_hybrid(const halay_optimizer *optimizer);

/* Whether a section of this algorithm and type needs section.scratch. */
bool needs_scratch(const halay_optimizer *optimizer, const algorithm_descriptor *algorithm,
                   halay_dtype type);
