#include "runtime/named/overlaps.h"

#include "core/device/dtype.h"
#include "core/util.h"

#include <stdlib.h>

typedef struct op_tensor {
  uintptr_t start, end;
  size_t op;
  bool is_output;
} op_tensor;

static int by_start(const void *a, const void *b) {
  const op_tensor *left = a;
  const op_tensor *right = b;
  return (left->start > right->start) - (left->start < right->start);
}

/* Broadcasts are left out, because overlapping views of one tensor receive the same values. */
static size_t list_tensors(const halay_handle *group, op_tensor *tensors) {
  size_t count = 0;
  for (size_t i = 0; i < group->count; i++) {
    const op_spec *spec = &group->specs[i];
    const op_data *data = &group->data[i];
    if (spec->kind == HALAY_BROADCAST || spec->kind == HALAY_BARRIER) continue;
    uintptr_t input = (uintptr_t)data->input;
    uintptr_t output = (uintptr_t)data->output;
    size_t input_bytes =
        (size_t)data->input_rows * spec_row_length(spec) * dtype_bytes((halay_dtype)spec->dtype);
    if (data->output_bytes > 0)
      tensors[count++] = (op_tensor){output, output + data->output_bytes, i, true};
    if (input_bytes > 0 && input != output)
      tensors[count++] = (op_tensor){input, input + input_bytes, i, false};
  }
  return count;
}

halay_status overlaps_check_group(const char *call, const halay_handle *group) {
  if (group->count == 1) return HALAY_OK;
  op_tensor *tensors = malloc(2 * group->count * sizeof *tensors);
  if (!tensors) return OUT_OF_MEMORY("an operation");
  size_t count = list_tensors(group, tensors);
  qsort(tensors, count, sizeof *tensors, by_start);
  halay_status status = HALAY_OK;
  op_tensor furthest = {0}; /* the one that ends last so far */
  for (const op_tensor *next = tensors; next < tensors + count && status == HALAY_OK; next++) {
    if (next->start < furthest.end && (next->is_output || furthest.is_output))
      status = FAIL(HALAY_ERROR_ARGUMENT,
                    "%s: '%s': operations %zu and %zu of the group overlap, and one writes there; "
                    "give a shared tensor only once",
                    call, group->key.name, min_size(furthest.op, next->op),
                    max_size(furthest.op, next->op));
    if (next->end > furthest.end) furthest = *next;
  }
  free(tensors);
  return status;
}
