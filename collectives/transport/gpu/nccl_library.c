#include "collectives/transport/gpu/nccl_library.h"

#include "core/util.h"

#include <dlfcn.h>
#include <stdbool.h>

static halay_status find(void *library, const char *name, void *function) {
  *(void **)function = dlsym(library, name);
  if (*(void **)function) return HALAY_OK;
  return FAIL(HALAY_ERROR_UNSUPPORTED, "libnccl.so.2 has no %s", name);
}

static halay_status check_version(void *library, int *version) {
  int (*get_version)(int *) = NULL;
  TRY(find(library, "ncclGetVersion", &get_version));
  *version = 0;
  get_version(version);
  if (*version >= OLDEST_NCCL_VERSION) return HALAY_OK;
  int major_unit = *version < 10000 ? 1000 : 10000; /* the encoding changed in 2.9 */
  return FAIL(HALAY_ERROR_UNSUPPORTED, "NCCL is version %d.%d, but Halay needs 2.14 or later",
              *version / major_unit, *version % major_unit / 100);
}

halay_status nccl_library_load(nccl_library *result) {
  /* Loading by soname finds any copy that the process already has, such as PyTorch's. */
  void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!library) return FAIL(HALAY_ERROR_UNSUPPORTED, "NCCL cannot be loaded (%s)", dlerror());
  TRY(check_version(library, &result->version));
  const struct {
    const char *name;
    void *function;
  } wanted[] = {{"ncclGetErrorString", &result->error_string},
                {"ncclGetLastError", &result->last_error},
                {"ncclGetUniqueId", &result->unique_id},
                {"ncclCommInitRankConfig", &result->init},
                {"ncclCommGetAsyncError", &result->async_error},
                {"ncclCommCount", &result->count},
                {"ncclCommFinalize", &result->finalize},
                {"ncclCommDestroy", &result->destroy},
                {"ncclCommAbort", &result->abort},
                {"ncclGroupStart", &result->group_start},
                {"ncclGroupEnd", &result->group_end},
                {"ncclSend", &result->send},
                {"ncclRecv", &result->receive},
                {"ncclBroadcast", &result->broadcast},
                {"ncclAllGather", &result->allgather},
                {"ncclAllReduce", &result->allreduce},
                {"ncclReduceScatter", &result->reduce_scatter}};
  for (size_t i = 0; i < LENGTH(wanted); i++)
    TRY(find(library, wanted[i].name, wanted[i].function));
  return HALAY_OK;
}

halay_status nccl_fail(const nccl_library *self, const char *what, int result) {
  const char *detail = self->last_error(NULL);
  bool has_detail = detail && *detail;
  return FAIL(HALAY_ERROR_TRANSPORT,
              "%s failed: %s%s%.400s; NCCL_DEBUG=WARN may say more, and HALAY_TRANSPORT=messages "
              "does without NCCL",
              what, self->error_string(result), has_detail ? ": " : "", has_detail ? detail : "");
}
