/* CUDA kernels for the operations of device_ops.h that cuBLAS does not provide. */
#pragma once

#include "examples/train/loss.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads every kernel now. CUDA otherwise loads a kernel at its first launch, and that load can
 * block behind a running NCCL collective. */
void gpu_load_kernels(void);

void gpu_repeat_row(float *rows, const float *row, int count, int width);
void gpu_sum_rows(float *sum, const float *rows, int count, int width);
void gpu_relu_mask(float *values, const float *activations, size_t length);
void gpu_cross_entropy(loss_args batch);

#ifdef __cplusplus
}
#endif
