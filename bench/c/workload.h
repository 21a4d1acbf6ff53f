/* A workload is a model's tensor shapes. Its file has a line "NAME<TAB>768x3072" for each tensor,
 * and may have blank lines and # comments. */
#pragma once

#include <halay/halay.h>

typedef struct workload_tensor {
  const char *name;
  int64_t shape[HALAY_MAX_DIMS];
  int ndim;
  size_t length, line;
} workload_tensor;

typedef struct workload {
  const char *path;
  char *text; /* the file's contents, into which the tensors' names point */
  workload_tensor *tensors;
  size_t count, parameters;
} workload;

/* Returns false on failure; then halay_last_error() names the file, the line and the cause. */
bool workload_read(const char *path, workload *result);
void workload_of_one_tensor(size_t length, workload *result);
void workload_free(workload *self);
