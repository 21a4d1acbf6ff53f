/* A host program that rounds another way, flushes subnormals or traps on NaN must neither change
 * nor stop a step. The mode is per thread. */
#ifndef HALAY_CORE_OS_FLOAT_MODE_H
#define HALAY_CORE_OS_FLOAT_MODE_H

#include <fenv.h>

static inline fenv_t float_mode_reset(void) {
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  return callers;
}

static inline void float_mode_restore(const fenv_t *callers) { fesetenv(callers); }

#endif
