#ifndef HALAY_TRAIN_GPU_OPS_H
#define HALAY_TRAIN_GPU_OPS_H

#include "examples/train/device_ops.h"

/* The operations run on the current GPU's default stream, which the optimizer uses too. */
const device_ops *gpu_ops(void);

#endif
