/* Checked CUDA calls, for the programs that use CUDA themselves. */
#pragma once

#include "cli/errors.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

/* Ends the program if a CUDA call has failed. */
#define CHECK_CUDA(call) check_cuda(#call, call)

static inline void check_cuda(const char *call, cudaError_t code) {
  if (code != cudaSuccess)
    check(halay_fail(HALAY_ERROR_DEVICE, "%s failed: %s", call, cudaGetErrorString(code)));
}

/* The memory is zeroed on the default stream. */
static inline void *allocate_on_gpu(size_t bytes) {
  void *memory = NULL;
  CHECK_CUDA(cudaMalloc(&memory, bytes));
  CHECK_CUDA(cudaMemsetAsync(memory, 0, bytes, NULL));
  return memory;
}

static inline void free_on_gpu(void *memory) { CHECK_CUDA(cudaFree(memory)); }

/* Looks up `name` in `library` and stores it in the function pointer at `function`. The library is
 * loaded here and not linked, so that the program starts on machines that lack it. */
static inline void load_function(const char *library, const char *name, void *function) {
  void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  *(void **)function = handle ? dlsym(handle, name) : NULL;
  if (*(void **)function) return;
  halay_fail(HALAY_ERROR_UNSUPPORTED, "%s; put %s on LD_LIBRARY_PATH, or use --device cpu",
             dlerror(), library);
  exit_with_error();
}
