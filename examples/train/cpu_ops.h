#pragma once

#include "examples/train/device_ops.h"

/* Limits OpenBLAS to `threads`, since each rank would otherwise take every core of the host. */
const device_ops *cpu_ops(int threads);
