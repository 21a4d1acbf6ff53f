/* Runs a kernel's threads on the host, each as a fiber that yields at barriers and shuffles. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Only x is modelled. */
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

typedef void (*simt_kernel)(void);
/* Casts the kernel back to its own type, and calls it with its one parameter. */
typedef void (*simt_caller)(simt_kernel kernel, const void *parameter);

cudaError_t simt_load_kernel(simt_kernel kernel);
cudaError_t simt_launch(simt_kernel kernel, simt_caller call, dim3 grid, dim3 block,
                        const void *parameter, size_t bytes, cudaStream_t stream);

void simt_barrier(void);
float simt_shuffle_down(unsigned mask, float value, unsigned distance);
/* Checks and counts an access to GPU memory. */
void simt_access(const void *memory, size_t bytes, bool is_write);
/* Checks an access to a table in GPU memory, which is not counted as traffic. */
void simt_table_access(const void *memory, size_t bytes, bool is_write);
/* Fences and atomics order the table accesses of a kernel's blocks, as races.c describes. */
void simt_fence(void);
void simt_atomic(const unsigned *counter);

#ifdef __cplusplus
}
#endif
