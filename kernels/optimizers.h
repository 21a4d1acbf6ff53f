/* The table of optimizers. The CPU's loops, the CUDA kernels and the list of presets are all
 * generated from it. A row `name` needs name_update in kernels/math/name.h, which is included
 * below, and name_presets in runtime/optimizers/name.c. */
#pragma once

#include "kernels/math/adam.h"
#include "kernels/math/adamw.h"
#include "kernels/math/lamb.h"
#include "kernels/math/muon.h"
#include "kernels/math/sgd.h"

/* What an optimizer's kernel loads and stores, besides the gradient and the weight. */
enum {
  USES_M = 1,
  USES_M_WITH_MOMENTUM = 2, /* only if the coefficients say has_momentum */
  USES_V = 4,
  /* The kernel stores the update direction u instead of new weights, for KERNEL_APPLY_DIRECTION. */
  WRITES_DIRECTION = 8,
  /* The kernel also takes the norms of w and u, from which KERNEL_TRUST_RATIOS scales the update.
   */
  HAS_TRUST_RATIOS = 16
};

#define FOR_EACH_OPTIMIZER(ROW)                                                                    \
  ROW(adamw, KERNEL_ADAMW, USES_M | USES_V)                                                        \
  ROW(adam, KERNEL_ADAM, USES_M | USES_V)                                                          \
  ROW(sgd, KERNEL_SGD, USES_M_WITH_MOMENTUM)                                                       \
  ROW(lamb, KERNEL_LAMB, USES_M | USES_V | WRITES_DIRECTION | HAS_TRUST_RATIOS)                    \
  ROW(muon, KERNEL_MUON, USES_M | WRITES_DIRECTION)
