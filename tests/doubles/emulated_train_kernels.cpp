#include "tests/doubles/cuda_language.h"

#include "examples/train/gpu_kernels.cu" /* NOLINT(bugprone-suspicious-include) */
