/* Resets the calling thread's floating-point mode. A program that rounds another way, flushes
 * subnormals or traps on NaN must not change a step's result or stop the step. */
#pragma once

#include <fenv.h>

static inline fenv_t float_mode_reset(void) {
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  return callers;
}

static inline void float_mode_restore(const fenv_t *callers) { fesetenv(callers); }
