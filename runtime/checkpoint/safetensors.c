#include "runtime/checkpoint/safetensors.h"

#include "core/device/dtype.h"
#include "core/os/files.h"
#include "core/utf8.h"
#include "core/util.h"
#include "runtime/model/shapes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static const char metadata_key[] = "__metadata__";
static const char *const type_names[] = {"F32", "F16", "BF16", "F64", "I8",  "I16", "I32",
                                         "I64", "U8",  "U16",  "U32", "U64", "BOOL"};

const char *safetensors_type_name(halay_dtype dtype) { return type_names[dtype]; }

halay_status safetensors_check_name(const char *name) {
  if (name[0] && strlen(name) <= HALAY_MAX_NAME_BYTES && is_utf8(name) &&
      strcmp(name, metadata_key) != 0)
    return HALAY_OK;
  return FAIL(
      HALAY_ERROR_ARGUMENT,
      "a checkpoint cannot hold the name '%.200s'; it must be 1 to %d bytes of UTF-8, and not %s",
      name, HALAY_MAX_NAME_BYTES, metadata_key);
}

json_t *json_shape(const int64_t *shape, int ndim) {
  json_t *list = json_array();
  for (int axis = 0; axis < ndim; axis++) list = json_with_item(list, json_integer(shape[axis]));
  return list;
}

halay_status tensor_spec_read(const char *name, const char *type, json_t *shape,
                              tensor_spec *spec) {
  size_t dtype = 0;
  while (dtype < LENGTH(type_names) && strcmp(type, type_names[dtype]) != 0) dtype++;
  *spec = (tensor_spec){(halay_dtype)dtype, (int)min_size(json_array_size(shape), INT_MAX),
                        .type_name = type};
  bool is_numbers = json_is_array(shape);
  for (size_t axis = 0; axis < min_size(json_array_size(shape), HALAY_MAX_DIMS); axis++) {
    is_numbers &= json_is_integer(json_array_get(shape, axis));
    spec->shape[axis] = json_integer_value(json_array_get(shape, axis));
  }
  if (!is_numbers)
    return FAIL(HALAY_ERROR_FILE, "the shape of tensor '%.1100s' is not a list of whole numbers",
                name);
  return shape_read("tensor", name, spec->shape, spec->ndim, spec->shape, &spec->length) == HALAY_OK
             ? HALAY_OK
             : HALAY_ERROR_FILE;
}

static halay_status read_offsets(const safetensors *self, const char *name, json_t *entry,
                                 stored_tensor *tensor) {
  json_int_t start = 0;
  json_int_t end = 0;
  TRY(prefix_error(name, json_take(entry, "{s[II!]}", "data_offsets", &start, &end)));
  if (start < 0 || end < start)
    return FAIL(HALAY_ERROR_FILE, "the offsets of tensor '%.1100s' are negative or out of order",
                name);
  *tensor = (stored_tensor){.name = name,
                            .spec = {.dtype = (halay_dtype)LENGTH(type_names)},
                            .at = self->data_at + (uint64_t)start,
                            .bytes = (uint64_t)(end - start)};
  return HALAY_OK;
}

/* On an error, `tensor` is left unchanged. */
static halay_status read_spec(json_t *entry, stored_tensor *tensor) {
  const char *type = "";
  json_t *shape = NULL;
  tensor_spec spec;
  TRY(prefix_error(tensor->name, json_take(entry, "{ss so}", "dtype", &type, "shape", &shape)));
  TRY(tensor_spec_read(tensor->name, type, shape, &spec));
  if (dtype_is_valid(spec.dtype) && tensor->bytes != spec.length * dtype_bytes(spec.dtype))
    return FAIL(HALAY_ERROR_FILE, "the offsets of tensor '%.1100s' do not fit its shape and type",
                tensor->name);
  tensor->spec = spec;
  return HALAY_OK;
}

halay_status safetensors_find(const safetensors *self, const char *name, stored_tensor *tensor) {
  json_t *entry = json_object_get(self->entries, name);
  if (!entry) return FAIL(HALAY_ERROR_FILE, "%.2000s has no tensor '%.1100s'", self->path, name);
  TRY(prefix_error(self->path, read_offsets(self, name, entry, tensor)));
  return prefix_error(self->path, read_spec(entry, tensor));
}

static int compare_offsets(const void *a, const void *b) {
  const stored_tensor *left = a;
  const stored_tensor *right = b;
  if (left->at != right->at) return left->at < right->at ? -1 : 1;
  return (left->bytes > right->bytes) - (left->bytes < right->bytes);
}

static halay_status read_entries(safetensors *self, uint64_t file_bytes) {
  self->metadata = json_incref(json_object_get(self->entries, metadata_key));
  json_object_del(self->entries, metadata_key);
  self->tensors = calloc(json_object_size(self->entries) + 1, sizeof *self->tensors);
  if (!self->tensors) return OUT_OF_MEMORY("a safetensors header");
  FOR_EACH_KEY(name, self->entries) {
    json_t *entry = json_object_get(self->entries, name);
    stored_tensor *tensor = &self->tensors[self->count++];
    TRY(prefix_error(self->path, read_offsets(self, name, entry, tensor)));
    if (read_spec(entry, tensor) == HALAY_ERROR_RESOURCE) return HALAY_ERROR_RESOURCE;
  }
  qsort(self->tensors, self->count, sizeof *self->tensors, compare_offsets);
  uint64_t end = self->data_at;
  for (const stored_tensor *one = self->tensors; one < self->tensors + self->count; one++) {
    if (one->at != end)
      return FAIL(HALAY_ERROR_FILE,
                  "%.2000s is damaged: tensor '%.1100s' does not start where the one before ends",
                  self->path, one->name);
    end += one->bytes;
  }
  if (end == file_bytes) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s is %s: it has %" PRIu64 " bytes, but its header promises %" PRIu64,
              self->path, end > file_bytes ? "cut off" : "damaged", file_bytes, end);
}

static halay_status read_header_size(const safetensors *self, uint64_t file_bytes,
                                     uint64_t *bytes) {
  char start[sizeof *bytes + 1];
  TRY(file_read_at(self->file, self->path, 0, start, sizeof start));
  memcpy(bytes, start, sizeof *bytes);
  bool is_whole = *bytes <= file_bytes - sizeof *bytes;
  if (is_whole && *bytes <= MAX_JSON_MIB * MIB) return HALAY_OK;
  if (memcmp(start, "version ", sizeof *bytes) == 0)
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s is only a Git LFS pointer; fetch the file with git lfs pull", self->path);
  if (start[sizeof *bytes] != '{' || *bytes >> 40)
    return FAIL(HALAY_ERROR_FILE, "%.2000s is not a safetensors file", self->path);
  if (!is_whole) return FAIL(HALAY_ERROR_FILE, "%.2000s is cut off inside its header", self->path);
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s has a header of %" PRIu64 " bytes, but the limit is %d MiB", self->path,
              *bytes, MAX_JSON_MIB);
}

/* The format allows U+0000 in names and metadata, but Jansson does not, so U+FFFD replaces it. */
static void replace_nuls(char *text, size_t bytes) {
  for (size_t i = 0; i + 6 <= bytes; i += text[i] == '\\' ? 2 : 1)
    if (memcmp(text + i, "\\u0000", 6) == 0) mempcpy(text + i + 2, "fffd", 4);
}

halay_status safetensors_open(const char *path, safetensors *self) {
  *self = (safetensors){.path = path, .file = -1};
  uint64_t file_bytes = 0;
  uint64_t bytes = 0;
  TRY(file_open(path, &self->file, &file_bytes));
  TRY(read_header_size(self, file_bytes, &bytes));
  self->data_at = sizeof bytes + bytes;
  char *text = malloc(bytes + 1);
  if (!text) return OUT_OF_MEMORY("a safetensors header");
  halay_status status = file_read_at(self->file, path, sizeof bytes, text, bytes);
  if (status == HALAY_OK) {
    replace_nuls(text, bytes);
    status = json_parse_object(path, text, bytes, &self->entries);
  }
  free(text);
  return status == HALAY_OK ? read_entries(self, file_bytes) : status;
}

void safetensors_close(safetensors *self) {
  if (self->file >= 0) close(self->file);
  json_decref(self->entries);
  json_decref(self->metadata);
  free(self->tensors);
}

halay_status safetensors_visit(const char *path, tensor_visitor *visit, void *user) {
  safetensors self;
  halay_status status = safetensors_open(path, &self);
  for (size_t i = 0; i < self.count && status == HALAY_OK; i++)
    status = visit(user, &self, &self.tensors[i]);
  safetensors_close(&self);
  return status;
}

halay_status safetensors_read(const safetensors *file, const stored_tensor *tensor, size_t first,
                              size_t length, void *to) {
  size_t width = dtype_bytes(tensor->spec.dtype);
  return file_read_at(file->file, file->path, tensor->at + first * width, to, length * width);
}
