#ifndef HALAY_RUNTIME_CONTEXT_H
#define HALAY_RUNTIME_CONTEXT_H

#include "collectives/gpu/gpu.h"
#include "collectives/transports.h"
#include "core/list.h"
#include "kernels/backend.h"

struct halay_context {
  settings settings;
  process_set *set;
  const set_layout *layout;
  transports transports; /* the CPU's */
  gpu *gpu;              /* NULL on the CPU */
  backend *backend;
  list optimizers;
  uint32_t optimizers_created;

  /* Only the optimizer expected to step next may reduce early, or ranks could interleave two of
   * them differently. All ranks expect the same one. */
  struct halay_optimizer *last_to_step;
  uint32_t next_to_step; /* its number */
  uint32_t early_buckets;
};

/* For what all ranks would say alike: only rank 0 logs it. */
#define LOG_ONCE(context, level, ...)                                                              \
  do {                                                                                             \
    if ((context)->layout->rank == 0) log_write(&(context)->settings.log, level, __VA_ARGS__);     \
  } while (0)

/* For a local call that may wait: fails if the context is broken, and names the call in messages.
 */
halay_status context_begin_call(halay_context *context, const char *call);

/* After an agreement: a rank that has started another number of buckets than rank 0, or else 0. */
int context_uneven_rank(const halay_context *context);

halay_status context_check_root(const halay_context *context, int root);

#endif
