#include "bench/c/workload.h"

#include "cli/outcome.h"
#include "cli/text_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const size_t max_parameters = (size_t)1 << 38;

/* Spreadsheets pad and quote fields, and add empty columns. */
static const char padding[] = " \t\",;";

static char *trim(char *text) {
  text += strspn(text, padding);
  size_t length = strlen(text);
  while (length > 0 && strchr(padding, text[length - 1])) text[--length] = '\0';
  return text;
}

static void cut_comment(char *line) {
  for (char *mark = strchr(line, '#'); mark; mark = strchr(mark + 1, '#'))
    if (mark == line || strchr(padding, mark[-1])) *mark = '\0';
}

static bool parse_shape(const char *text, workload_tensor *tensor) {
  tensor->length = 1;
  for (;;) {
    text += strspn(text, " ");
    if (tensor->ndim == HALAY_MAX_DIMS || !isdigit((unsigned char)*text)) return false;
    char *end = NULL;
    unsigned long long extent = strtoull(text, &end, 10);
    if (extent > max_parameters ||
        __builtin_mul_overflow(tensor->length, extent, &tensor->length) ||
        tensor->length > max_parameters)
      return false;
    tensor->shape[tensor->ndim++] = (int64_t)extent;
    text = end + strspn(end, " ");
    if (*text == '\0') return true;
    if (tolower((unsigned char)*text++) != 'x') return false;
  }
}

/* The name ends at a tab; failing that at a semicolon or comma; failing that at a space. */
static char *split_fields(char *line) {
  char *separator = NULL;
  for (const char *kind = "\t;, "; *kind && !separator; kind++) separator = strchr(line, *kind);
  if (!separator) return line + strlen(line);
  *separator = '\0';
  return separator + 1;
}

static bool parse_line(workload *self, char *line, size_t number) {
  cut_comment(line);
  line = trim(line);
  if (*line == '\0') return true;
  const char *shape = trim(split_fields(line));
  const char *name = trim(line);
  if (self->count == 0 && strcasecmp(shape, "shape") == 0) return true; /* a heading */
  workload_tensor tensor = {.line = number};
  if (!parse_shape(shape, &tensor))
    return refuse("%s, line %zu: the shape of '%.100s' is '%.100s', but should be like 768x3072, "
                  "with at most %d dimensions and 2^38 elements",
                  self->path, number, name, shape, HALAY_MAX_DIMS);
  tensor.name = memcpy(allocate(strlen(name) + 1, 1), name, strlen(name));
  self->tensors[self->count++] = tensor;
  self->parameters += tensor.length;
  return true;
}

bool workload_read(const char *path, workload *result) {
  *result = (workload){.path = path};
  char *text = text_file_read(path);
  if (!text) return false;
  size_t lines = 1;
  for (const char *at = text; *at; at++) lines += *at == '\n';
  result->tensors = allocate(lines, sizeof *result->tensors);
  bool is_read = true;
  char *rest = text;
  for (size_t number = 1; rest && is_read; number++)
    is_read = parse_line(result, strsep(&rest, "\n"), number);
  free(text);
  return is_read && (result->parameters > 0 || refuse("%s lists no parameters", path));
}

void workload_of_one_tensor(size_t length, workload *result) {
  static const char name[] = "tensor";
  *result = (workload){.path = name,
                       .tensors = allocate(1, sizeof(workload_tensor)),
                       .count = 1,
                       .parameters = length};
  result->tensors[0] = (workload_tensor){
      memcpy(allocate(sizeof name, 1), name, sizeof name), {(int64_t)length}, 1, length, 1};
}

void workload_free(workload *self) {
  for (size_t i = 0; i < self->count; i++) free(self->tensors[i].name);
  free(self->tensors);
}
