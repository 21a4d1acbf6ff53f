#pragma once

#include "collectives/engine/engine.h"
#include "collectives/engine/exclusive_call.h"
#include "runtime/local_comm.h"
#include "runtime/optimizers/algorithm.h"
#include "runtime/step/loss_scale/scaler.h"

struct halay_context {
  settings settings;
  communicator *comm;
  const comm_topology *topology;
  op_engine *engine;
  gpu_context *_Atomic gpu; /* NULL on the CPU */
  backend *backend;         /* the GPU's kernels if there is one, and otherwise the context's own */
  local_comm local;
  list optimizers, outfeeds;
  list samplers; /* the sampler_usage of each */
  uint32_t optimizers_created;
  pid_t exiting_process; /* the caller of halay_shutdown_at_exit */
  /* Buffers for a broadcast. They lie here because MPI may still write to them after a timeout. */
  group_values incoming_values;
  loss_scaler incoming_scaler;
};

/* Only rank 0 logs a message that every rank would write alike. */
#define LOG_ONCE(context, level, ...)                                                              \
  do {                                                                                             \
    if ((context)->topology->rank == 0) log_write(&(context)->settings.log, level, __VA_ARGS__);   \
  } while (0)

/* Begins a local call that may wait. It fails if the context is broken, and gives later error
 * messages the call's name. */
halay_status context_begin_call(halay_context *context, const char *call);

/* The body of a collective call. It waits until all ranks have made the call, and then evaluates
 * and returns `work`, with the communicator to itself. */
#define RETURN_AS_EXCLUSIVE_CALL(context, work)                                                    \
  do {                                                                                             \
    op_engine *call_engine = (context)->engine;                                                    \
    TRY(engine_begin_exclusive_call(call_engine, __func__));                                       \
    return engine_end_exclusive_call(call_engine, work);                                           \
  } while (0)

/* Steps and named collectives share these host transports. */
static inline transports *context_transports(const halay_context *context) {
  return &context->engine->global_set->resources.transports;
}

/* Returns false only if the context is on a GPU, and `memory` is not that GPU's. */
bool context_device_holds(const halay_context *context, const void *memory);

halay_status context_check_root(const halay_context *context, int root);
