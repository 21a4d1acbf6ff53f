#include "kernels/cpu/cblas_library.h"

#include "core/util.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>

static bool find(void *library, const char *prefix, const char *name, void *function) {
  char symbol[64];
  snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
  return (*(void **)function = dlsym(library, symbol)) != NULL;
}

/* The usual builds of OpenBLAS have no bfloat16 products. PyTorch has MKL linked in on x86-64. */
static void find_bfloat16(cblas_library *self) {
  static const char *const sonames[] = {"libtorch_cpu.so", "libmkl_rt.so.2"};
  for (size_t i = 0; i < LENGTH(sonames) && !self->bfloat16_gemm; i++) {
    void *library = dlopen(sonames[i], RTLD_NOW | RTLD_NOLOAD);
    if (library && find(library, "", "MKL_Set_Num_Threads_Local", &self->set_bfloat16_threads))
      find(library, "", "cblas_gemm_bf16bf16f32", &self->bfloat16_gemm);
  }
}

halay_status cblas_library_load(cblas_library *result) {
  /* The first is the Python package's own OpenBLAS, which lies beside libhalay. */
  static const struct {
    const char *soname, *prefix;
  } choices[] = {{"libscipy_openblas.so", "scipy_"},
                 {"libopenblas.so.0", ""},
                 {"libblis.so.4", ""},
                 {"libcblas.so.3", ""},
                 {"libblas.so.3", ""}};
  *result = (cblas_library){0};
  for (size_t i = 0; i < LENGTH(choices); i++) {
    void *library = dlopen(choices[i].soname, RTLD_NOW | RTLD_LOCAL);
    const char *prefix = choices[i].prefix;
    if (!library || !find(library, prefix, "cblas_sgemm", &result->sgemm) ||
        !find(library, prefix, "cblas_ssyrk", &result->ssyrk))
      continue;
    if (find(library, prefix, "openblas_get_num_threads", &result->get_threads))
      find(library, prefix, "openblas_set_num_threads", &result->set_threads);
    find_bfloat16(result);
    return HALAY_OK;
  }
  return FAIL(HALAY_ERROR_UNSUPPORTED,
              "no CBLAS can be loaded; install OpenBLAS, which on Debian is libopenblas0");
}
