#include "bench/c/workload.h"

#include "cli/errors.h"
#include "core/text_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_MIB = 16 };

static const size_t max_parameters = (size_t)1 << 38;

static bool is_blank_or_comment(const char *text) {
  text += strspn(text, " \t");
  return *text == '\0' || *text == '#';
}

static bool parse_shape(const char *text, workload_tensor *tensor) {
  tensor->length = 1;
  for (char *end = NULL;; text = end + 1) {
    if (tensor->ndim == HALAY_MAX_DIMS || !isdigit((unsigned char)*text)) return false;
    unsigned long long extent = strtoull(text, &end, 10);
    if (extent > max_parameters ||
        __builtin_mul_overflow(tensor->length, extent, &tensor->length) ||
        tensor->length > max_parameters)
      return false;
    tensor->shape[tensor->ndim++] = (int64_t)extent;
    if (*end != 'x') return is_blank_or_comment(end);
  }
}

static bool parse_line(workload *self, char *line, size_t number) {
  if (is_blank_or_comment(line)) return true;
  char *shape = line + strspn(line, " \t");
  const char *name = strsep(&shape, "\t");
  if (!shape)
    return fail("%s, line %zu: '%.100s' has no tab between the name and the shape", self->path,
                number, name);
  workload_tensor tensor = {.name = name, .line = number};
  if (!parse_shape(shape, &tensor))
    return fail("%s, line %zu: the shape of '%.100s' is '%.100s', but should be like 768x3072, "
                "with at most %d dimensions and 2^38 elements%s",
                self->path, number, name, shape, HALAY_MAX_DIMS,
                self->count == 0 ? "; a heading must start with #" : "");
  self->tensors[self->count++] = tensor;
  self->parameters += tensor.length;
  return true;
}

bool workload_read(const char *path, workload *result) {
  char *text = NULL;
  halay_status status = text_file_read(path, MAX_FILE_MIB, &text);
  *result = (workload){.path = path, .text = text};
  if (status != HALAY_OK) return false;
  size_t lines = 1;
  for (const char *at = text; *at; at++) lines += *at == '\n';
  result->tensors = allocate(lines, sizeof *result->tensors);
  bool is_read = true;
  char *rest = text;
  for (size_t number = 1; rest && is_read; number++)
    is_read = parse_line(result, strsep(&rest, "\n"), number);
  return is_read && (result->parameters > 0 || fail("%s lists no parameters", path));
}

void workload_of_one_tensor(size_t length, workload *result) {
  *result =
      (workload){.tensors = allocate(1, sizeof(workload_tensor)), .count = 1, .parameters = length};
  result->tensors[0] = (workload_tensor){"tensor", {(int64_t)length}, 1, length, 1};
}

void workload_free(workload *self) {
  free(self->text);
  free(self->tensors);
}
