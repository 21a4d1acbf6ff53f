/* The part of NCCL's ABI that Halay uses, as it has stood since 2.14. Declaring it here means that
 * a machine with no nccl.h still builds a Halay that uses NCCL. The tests' NCCL is built from the
 * real header, and so checks these declarations. */
#pragma once

#include "core/device/device.h"

/* The first version with non-blocking communicators, the only ones that are safe to abort. */
enum { OLDEST_NCCL_VERSION = 21400 };

enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7 };
enum { NCCL_BYTES = 1, NCCL_FLOAT16 = 6, NCCL_FLOAT32 = 7, NCCL_BFLOAT16 = 9 };
enum { NCCL_SUM = 0 };

typedef struct nccl_comm *nccl_handle;

typedef struct nccl_id {
  char bytes[128];
} nccl_id;

/* NCCL defaults every field that is newer than `version`. */
typedef struct nccl_config {
  size_t size;
  unsigned magic, version;
  int blocking;
} nccl_config;

#define NCCL_NON_BLOCKING                                                                          \
  { sizeof(nccl_config), 0xcafebeef, OLDEST_NCCL_VERSION, 0 }

typedef struct nccl_library {
  int version;
  const char *(*error_string)(int result);
  const char *(*last_error)(nccl_handle handle);
  int (*unique_id)(nccl_id *id);
  int (*init)(nccl_handle *handle, int ranks, nccl_id id, int rank, nccl_config *config);
  int (*async_error)(nccl_handle handle, int *result);
  int (*count)(nccl_handle handle, int *ranks);
  int (*finalize)(nccl_handle handle);
  int (*destroy)(nccl_handle handle);
  int (*abort)(nccl_handle handle);
  int (*group_start)(void);
  int (*group_end)(void);
  int (*send)(const void *from, size_t count, int type, int peer, nccl_handle, stream_handle);
  int (*receive)(void *to, size_t count, int type, int peer, nccl_handle, stream_handle);
  int (*broadcast)(const void *from, void *to, size_t count, int type, int root, nccl_handle,
                   stream_handle);
  int (*allgather)(const void *from, void *to, size_t count, int type, nccl_handle, stream_handle);
  int (*allreduce)(const void *from, void *to, size_t count, int type, int op, nccl_handle,
                   stream_handle);
  int (*reduce_scatter)(const void *from, void *to, size_t count, int type, int op, nccl_handle,
                        stream_handle);
} nccl_library;

/* Returns HALAY_ERROR_UNSUPPORTED if NCCL is missing or too old. The library is never unloaded. */
halay_status nccl_library_load(nccl_library *result);

/* Sets the error text for `result`, which the NCCL call `what` returned. */
halay_status nccl_fail(const nccl_library *self, const char *what, int result);
