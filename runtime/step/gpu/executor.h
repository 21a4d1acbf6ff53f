/* A step on GPUs reduces the buckets, updates all that this rank holds at once, and then
 * allgathers the weights. The host only queues this work. */
#ifndef HALAY_RUNTIME_STEP_GPU_EXECUTOR_H
#define HALAY_RUNTIME_STEP_GPU_EXECUTOR_H

#include "runtime/step/executor.h"

extern const step_executor gpu_executor;

#endif
