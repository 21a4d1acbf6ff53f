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

halay_status context_check_root(const halay_context *context, int root);

#endif
