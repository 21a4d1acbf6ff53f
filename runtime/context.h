#ifndef HALAY_RUNTIME_CONTEXT_H
#define HALAY_RUNTIME_CONTEXT_H

#include "collectives/engine/engine.h"
#include "runtime/optimizers/algorithm.h"
#include "runtime/step/loss_scale/scaler.h"

struct halay_context {
  settings settings;
  communicator *comm;
  const comm_topology *topology;
  op_engine *engine;
  gpu_context *_Atomic gpu; /* NULL on the CPU */
  backend *backend;         /* the GPU's kernels if there is one, and otherwise the context's own */
  list optimizers, outfeeds;
  list samplers; /* the sampler_usage of each */
  uint32_t optimizers_created;
  /* Buffers for a broadcast. They lie here because MPI may still write to them after a timeout. */
  group_values incoming_values;
  loss_scaler incoming_scaler;
};

/* For what all ranks would say alike: only rank 0 logs it. */
#define LOG_ONCE(context, level, ...)                                                              \
  do {                                                                                             \
    if ((context)->topology->rank == 0) log_write(&(context)->settings.log, level, __VA_ARGS__);   \
  } while (0)

/* For a local call that may wait: fails if the context is broken, and names the call in messages.
 */
halay_status context_begin_call(halay_context *context, const char *call);

/* The body of a collective call: takes a turn, and returns `work`, which is evaluated within it. */
#define RETURN_AS_EXCLUSIVE_CALL(context, work)                                                    \
  do {                                                                                             \
    op_engine *call_engine = (context)->engine;                                                    \
    TRY(engine_begin_exclusive_call(call_engine, __func__));                                       \
    return engine_end_exclusive_call(call_engine, work);                                           \
  } while (0)

/* The host's, which steps and named operations share. */
static inline transports *context_transports(const halay_context *context) {
  return &context->engine->global_set->op_executors.transports;
}

/* False if the context is on a GPU, and this is not that GPU's memory. */
bool context_device_holds(const halay_context *context, const void *memory);

halay_status context_check_root(const halay_context *context, int root);

#endif
