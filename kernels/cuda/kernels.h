/* The C functions through which backend.c launches the CUDA kernels. */
#pragma once

#include "kernels/cuda/params.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t cuda_preload_kernels(void);
/* The kernels use grid-stride loops, so any grid_size from 1 up does all the work. */
cudaError_t cuda_launch_kernel(cuda_args *args, unsigned grid_size, cudaStream_t stream);
cudaError_t cuda_launch_reduce(cuda_reduce_args *args, unsigned grid_size, cudaStream_t stream);
cudaError_t cuda_launch_non_finite(cuda_reduce_args *args, unsigned grid_size, cudaStream_t stream);
cudaError_t cuda_launch_normalize(cuda_normalize_args *args, unsigned grid_size,
                                  cudaStream_t stream);
cudaError_t cuda_launch_convert(cuda_convert_args *args, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
