/* The plan and every table that a step writes, made at commit so that a step allocates nothing. */
#ifndef HALAY_RUNTIME_WORKSPACE_H
#define HALAY_RUNTIME_WORKSPACE_H

#include "collectives/transport.h"
#include "runtime/plan.h"

typedef struct workspace {
  plan plan;
  kernel_tables tables;
  kernel_rule *rules;
  uint8_t *is_active; /* for each tensor: some rank has a gradient in this step */
  shard_pointers pointers;
} workspace;

halay_status workspace_create(const plan_input *input, workspace *result);
void workspace_free(workspace *self);

#endif
