#include "tests/doubles/cuda_language.h"

#include "kernels/cuda/kernels.cu" /* NOLINT(bugprone-suspicious-include) */
