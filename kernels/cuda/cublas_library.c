#include "kernels/cuda/cublas_library.h"

#include "core/util.h"

#include <dlfcn.h>

static void *open_with(int flags) {
  void *library = dlopen("libcublas.so.13", flags);
  return library ? library : dlopen("libcublas.so.12", flags);
}

halay_status cublas_library_load(cublas_library *result) {
  /* A copy that the process already has, such as PyTorch's, is known to suit the driver. */
  void *library = open_with(RTLD_NOW | RTLD_NOLOAD);
  if (!library) library = open_with(RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "neither libcublas.so.13 nor libcublas.so.12 can be loaded; add its folder to "
                "LD_LIBRARY_PATH");
  const struct {
    const char *name;
    void *function;
  } wanted[] = {{"cublasCreate_v2", &result->create},
                {"cublasDestroy_v2", &result->destroy},
                {"cublasSetStream_v2", &result->set_stream},
                {"cublasGemmEx", &result->gemm},
                {"cublasGetStatusName", &result->status_name}};
  for (size_t i = 0; i < LENGTH(wanted); i++)
    if (!(*(void **)wanted[i].function = dlsym(library, wanted[i].name)))
      return FAIL(HALAY_ERROR_UNSUPPORTED, "cuBLAS has no %s", wanted[i].name);
  return HALAY_OK;
}
