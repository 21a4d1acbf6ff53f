/* A step on CPUs, as the fewest passes over memory that its options allow. A pass reduces, updates
 * and allgathers each bucket while it is in cache. */
#ifndef HALAY_RUNTIME_STEP_CPU_EXECUTOR_H
#define HALAY_RUNTIME_STEP_CPU_EXECUTOR_H

#include "runtime/step/executor.h"

extern const step_executor cpu_executor;

#endif
