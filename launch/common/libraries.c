#include "launch/common/libraries.h"

#include <dlfcn.h>
#include <stdio.h>

any_function find_function(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
  any_function function = NULL;
  if (handle) *(void **)&function = dlsym(handle, name);
  return function;
}

static int query_version(const char *library, const char *name) {
  int (*get)(int *) = (int (*)(int *))find_function(library, name);
  int version = 0;
  return get && get(&version) == 0 ? version : 0;
}

const char *cuda_driver_version(void) {
  static char text[32];
  int version = query_version("libcuda.so.1", "cuDriverGetVersion");
  snprintf(text, sizeof text, "%d.%d", version / 1000, version % 1000 / 10);
  return version ? text : "none";
}

const char *nccl_version(void) {
  static char text[32];
  int version = query_version("libnccl.so.2", "ncclGetVersion");
  snprintf(text, sizeof text, "%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
  return version ? text : "none";
}
