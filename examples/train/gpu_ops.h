#pragma once

#include "examples/train/device_ops.h"

/* The operations run on the current GPU's default stream, which the optimizer uses too. */
const device_ops *gpu_ops(void);
