/* What each operation reads and writes. */
#ifndef HALAY_KERNELS_OPS_H
#define HALAY_KERNELS_OPS_H

#include "kernels/args.h"
#include "kernels/inline.h"

KERNEL_INLINE bool reads_sources(kernel_op op) {
  return op != KERNEL_LAMB_APPLY && op != KERNEL_ZERO;
}
KERNEL_INLINE bool keeps_sum(kernel_op op) { return op == KERNEL_SUM || op == KERNEL_SUM_NORM; }
KERNEL_INLINE bool clears_gradient(kernel_op op) { return op == KERNEL_STASH || op == KERNEL_ZERO; }

KERNEL_INLINE bool takes_norms(kernel_op op) {
  return op == KERNEL_SUM_NORM || op == KERNEL_LAMB_MOMENTS;
}

KERNEL_INLINE bool uses_moments(kernel_op op) {
  return op == KERNEL_ADAMW || op == KERNEL_LAMB_MOMENTS;
}

KERNEL_INLINE bool uses_m(kernel_op op, const kernel_coefficients *coefficients) {
  return uses_moments(op) || (op == KERNEL_SGD && coefficients->has_momentum);
}

KERNEL_INLINE bool updates_weights(kernel_op op) {
  return op == KERNEL_ADAMW || op == KERNEL_SGD || op == KERNEL_LAMB_APPLY;
}

/* These need the tensor's rule, and do nothing in a step that is skipped. */
KERNEL_INLINE bool optimizes(kernel_op op) { return updates_weights(op) || uses_moments(op); }

/* Either can be the first to see a step's gradient. */
KERNEL_INLINE bool can_measure(kernel_op op) {
  return op == KERNEL_SUM_NORM || (optimizes(op) && op != KERNEL_LAMB_APPLY);
}

#endif
