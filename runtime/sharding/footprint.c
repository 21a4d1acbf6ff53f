#include "runtime/sharding/footprint.h"

#include "core/os/machine.h"
#include "core/util.h"
#include "kernels/newton_schulz.h"
#include "runtime/model/params.h"

/* Kernels store float32 sums and directions over a gradient, unless it is narrow or borrowed. A
 * rank that reduces nothing stores no sum of borrowed gradients, since it cannot accumulate them.
 */
bool needs_scratch(const halay_optimizer *optimizer, const algorithm_descriptor *algorithm,
                   halay_dtype type) {
  const halay_context *context = optimizer->context;
  if (!optimizer->layout.borrows_gradients) return type != HALAY_F32;
  return context->topology->size > 1 || (context->gpu && context->gpu->transport) ||
         writes_direction(first_kernel(algorithm));
}

/* A rank gets about its share of the new matrices, but none is split. Each thread has scratch for
 * one of them. */
static double matrix_phase_bytes(const halay_optimizer *optimizer) {
  const halay_context *context = optimizer->context;
  double share = 0;
  double largest = 0;
  for (size_t i = optimizer->model.committed; i < optimizer->model.params.count; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    if (param->kind == PARAM_VARIABLE || !takes_matrices(algorithm_of(param))) continue;
    share += (double)(param->length * sizeof(float)) / context->topology->size;
    largest = fmax(largest, (double)(param->length * sizeof(float)));
  }
  double own = fmax(share, largest);
  return own +
         MAX_SCRATCH_RATIO * fmin(own, largest * (context->gpu ? 1 : context->settings.threads));
}

double footprint_bytes(const halay_optimizer *optimizer, sharding_strategy chosen) {
  const comm_topology *topology = optimizer->context->topology;
  shard_range held = holders_for(chosen, topology, topology->rank).held;
  double share = topology->shares[held.end] - topology->shares[held.first];
  double bytes = optimizer->layout.committed_bytes;
  for (size_t i = optimizer->model.committed; i < optimizer->model.params.count; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    bytes += (double)param_bytes(param);
    if (param->kind == PARAM_VARIABLE) continue;
    const algorithm_descriptor *algorithm = algorithm_of(param);
    kernel_op op = first_kernel(algorithm);
    double slot_bytes = (double)(param->length * sizeof(float));
    /* A slot that only momentum uses may never be touched, so it is not counted. */
    int slots = has_trait(op, USES_M) + has_trait(op, USES_V) + (param->dtype != HALAY_F32) +
                needs_scratch(optimizer, algorithm, param->dtype);
    bytes += (double)param_bytes(param) + slot_bytes * slots * share;
  }
  return bytes + matrix_phase_bytes(optimizer);
}

/* Linux grants memory that it does not have, and kills the process that touches it. */
halay_status footprint_check(const halay_optimizer *optimizer) {
  if (optimizer->context->gpu) return HALAY_OK;
  const comm_topology *topology = optimizer->context->topology;
  /* If memory is short, "auto" becomes "sharded". */
  sharding_strategy wanted = optimizer->layout.strategy;
  double sharded = footprint_bytes(optimizer, STRATEGY_SHARDED);
  double bytes = wanted == STRATEGY_AUTO ? sharded : footprint_bytes(optimizer, wanted);
  double gib = (double)(1024 * MIB);
  double available = machine_memory_bytes();
  if (bytes * topology->local_size <= available) return HALAY_OK;
  return FAIL(
      HALAY_ERROR_RESOURCE,
      "the model needs %.1f GiB for each of this host's %d rank(s), but the job may use %.1f GiB%s",
      bytes / gib, topology->local_size, available / gib,
      bytes > sharded ? "; the strategy sharded needs less" : "");
}

/* Halay cannot know how much the program's activations need, so it leaves them most of the rest. */
bool footprint_allows_hybrid(const halay_optimizer *optimizer) {
  const halay_context *context = optimizer->context;
  double memory = context->gpu ? (double)context->gpu->device->memory_bytes
                               : machine_memory_bytes() / context->topology->local_size;
  double sharded = footprint_bytes(optimizer, STRATEGY_SHARDED);
  return footprint_bytes(optimizer, STRATEGY_HYBRID) - sharded <= (memory - sharded) / 4;
}
