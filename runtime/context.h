#ifndef HALAY_RUNTIME_CONTEXT_H
#define HALAY_RUNTIME_CONTEXT_H

#include "collectives/transports.h"
#include "core/list.h"
#include "kernels/backend.h"

struct halay_context {
  settings settings;
  process_set *set;
  const set_layout *layout;
  transports transports;
  backend *backend;
  list optimizers;
  uint64_t optimizers_created;
};

/* For what all ranks would say alike: only rank 0 logs it. */
#define LOG_ONCE(context, level, ...)                                                              \
  do {                                                                                             \
    if ((context)->layout->rank == 0) log_write(&(context)->settings.log, level, __VA_ARGS__);     \
  } while (0)

halay_status context_check_root(const halay_context *context, int root);

#endif
