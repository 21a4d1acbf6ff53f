/* CUDA's keywords and intrinsics for a host C++ compiler. A .cu file included after this one runs
 * under the emulation of simt.h. */
#pragma once

#include "tests/doubles/simt.h"

#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#undef __global__
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __global__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

template <class Value> static Value __ldcs(const Value *from) {
  Value value;
  simt_access(from, sizeof value, false);
  memcpy(&value, from, sizeof value);
  return value;
}

template <class Value> static void __stcs(Value *to, Value value) {
  simt_access(to, sizeof value, true);
  memcpy(to, &value, sizeof value);
}

/* kernels/cuda/tables.cuh calls this hook, so that races between blocks can be detected. */
#define ON_TABLE_ACCESS(trace_entry, is_write)                                                     \
  simt_table_access(&(trace_entry), sizeof(trace_entry), is_write)

/* The kernels use __ldcg only to read tables. */
template <class Value> static Value __ldcg(const Value *from) {
  Value value;
  ON_TABLE_ACCESS(*from, false);
  memcpy(&value, from, sizeof value);
  return value;
}

static inline unsigned __float_as_uint(float value) {
  unsigned bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float __uint_as_float(unsigned bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float __shfl_down_sync(unsigned mask, float value, unsigned distance) {
  return simt_shuffle_down(mask, value, distance);
}

static inline void __syncthreads() { simt_barrier(); }
static inline void __threadfence() { simt_fence(); }
/* NOLINTEND(bugprone-reserved-identifier) */

static inline void atomicAdd(unsigned *counter, unsigned term) {
  simt_atomic(counter);
  *counter += term;
}

static inline void atomicMax(unsigned long long *record, unsigned long long value) {
  simt_atomic((unsigned *)record);
  if (value > *record) *record = value;
}

static inline unsigned atomicInc(unsigned *counter, unsigned last) {
  simt_atomic(counter);
  unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

template <class Parameter>
static cudaError_t cudaFuncGetAttributes(cudaFuncAttributes * /*unused*/,
                                         void (*kernel)(Parameter)) {
  return simt_load_kernel((simt_kernel)kernel);
}

template <class Parameter>
static cudaError_t cudaLaunchKernel(void (*kernel)(Parameter), dim3 grid, dim3 block,
                                    void **parameters, size_t /*shared*/, cudaStream_t stream) {
  simt_caller call = [](simt_kernel untyped, const void *parameter) {
    ((void (*)(Parameter))untyped)(*(const Parameter *)parameter);
  };
  return simt_launch((simt_kernel)kernel, call, grid, block, parameters[0], sizeof(Parameter),
                     stream);
}
