#include "runtime/checkpoint/images.h"

#include "core/device/dtype.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "kernels/cpu/reduce.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/memory.h"
#include "runtime/model/params.h"
#include "runtime/model/shapes.h"
#include "runtime/sharding/state.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Building one safetensors file. */

typedef struct source {
  const void *memory;
  size_t bytes;
  halay_dtype dtype;
  halay_allowed_values allowed;
  bool is_on_host;
  const char *name; /* for errors */
} source;

/* A tensor that no step has updated may be a mask of infinities. */
static source source_of_param(const halay_param *param, const void *memory, size_t length,
                              halay_dtype dtype) {
  return (source){memory, length * dtype_bytes(dtype), dtype,
                  param->updates.count == 0 ? HALAY_ALLOW_INFINITY : HALAY_ALLOW_FINITE,
                  .name = param->name};
}

typedef struct builder {
  const halay_optimizer *optimizer;
  json_t *header;
  buffer sources;
  size_t bytes;
} builder;

static halay_status add_tensor(builder *self, const char *name, const int64_t *shape, int ndim,
                               source from) {
  if (json_object_get(self->header, name))
    return FAIL(HALAY_ERROR_ARGUMENT, "two tensors have the name '%.1100s'", name);
  json_t *entry = json_pack("{ss so s[II]}", "dtype", safetensors_type_name(from.dtype), "shape",
                            json_shape(shape, ndim), "data_offsets", (json_int_t)self->bytes,
                            (json_int_t)self->bytes + (json_int_t)from.bytes);
  if (json_object_set_new(self->header, name, entry) != 0) return OUT_OF_MEMORY("a checkpoint");
  self->bytes += from.bytes;
  return buffer_append(&self->sources, &from, sizeof from);
}

/* In a dry run, `data` is left unchanged. */
static halay_status add_image(file_images *all, const char *name, const char *content, size_t bytes,
                              char **data) {
  if (all->is_dry_run) return HALAY_OK;
  file_image *image = &all->files[all->count];
  if (!image->data || image->capacity < bytes) {
    host_allocator.release(&host_allocator, image->data, image->capacity);
    *image = (file_image){.capacity = bytes + 4 * KIB}; /* A later header may be a little longer. */
    TRY(host_allocator.allocate(&host_allocator, image->capacity, "a checkpoint's copy",
                                &image->data));
  }
  image->content = content;
  image->bytes = bytes;
  snprintf(image->name, sizeof image->name, "%s", name);
  all->count++;
  *data = image->data;
  return HALAY_OK;
}

/* The writer thread checks the copy, and by then an attachment's name may have been freed. */
static halay_status copy_tensor(const halay_optimizer *optimizer, source from, char *to,
                                file_images *all) {
  if (!from.is_on_host) TRY(memory_read(optimizer, to, from.memory, from.bytes));
  if (from.is_on_host && from.bytes > 0) memcpy(to, from.memory, from.bytes);
  if (from.allowed == HALAY_ALLOW_NAN || from.dtype > HALAY_F64) return HALAY_OK;
  from.memory = to;
  TRY(buffer_append(&all->names, from.name, strlen(from.name) + 1));
  return buffer_append(&all->floats, &from, sizeof from);
}

/* Spaces after the header align the data. */
static halay_status copy_tensors(const builder *self, file_images *all, const char *name,
                                 const char *content) {
  char *text = json_to_text(self->header, JSON_COMPACT);
  if (!text) return OUT_OF_MEMORY("a checkpoint");
  uint64_t header_bytes = round_up(strlen(text), 8);
  char *to = NULL;
  halay_status status = checkpoint_check_json_size(name, header_bytes);
  if (status == HALAY_OK)
    status = add_image(all, name, content, sizeof header_bytes + header_bytes + self->bytes, &to);
  if (to) {
    to = mempcpy(to, &header_bytes, sizeof header_bytes);
    memset(mempcpy(to, text, strlen(text)), ' ', header_bytes - strlen(text));
  }
  free(text);
  if (!to) return status;
  to += header_bytes;
  const source *sources = (const source *)self->sources.data;
  for (size_t i = 0; i < self->sources.bytes / sizeof *sources; to += sources[i++].bytes)
    TRY(copy_tensor(self->optimizer, sources[i], to, all));
  return HALAY_OK;
}

/* Hugging Face's loaders require this metadata. */
static builder begin_file(const halay_optimizer *optimizer) {
  return (builder){optimizer, .header = json_pack("{s{ss}}", "__metadata__", "format", "pt")};
}

/* `status` is the result of adding the tensors. A file with no tensors is left out. */
static halay_status end_file(builder *self, halay_status status, file_images *all, const char *name,
                             const char *content) {
  if (status == HALAY_OK && self->sources.bytes > 0)
    status = copy_tensors(self, all, name, content);
  json_decref(self->header);
  free(self->sources.data);
  return status;
}

/* ---- The files. */

enum { NAME_BYTES = sizeof((file_image *)0)->name };

static const char *shard_name(const char *stem, int rank, int ranks, char name[NAME_BYTES]) {
  if (ranks == 1)
    snprintf(name, NAME_BYTES, "%s.safetensors", stem);
  else
    snprintf(name, NAME_BYTES, "%s-%05d-of-%05d.safetensors", stem, rank + 1, ranks);
  return name;
}

/* A tensor that one rank saves whole: one of the optimizer's, or an attachment. */
typedef struct whole_tensor {
  source from;
  const int64_t *shape;
  int ndim, rank;
  bool is_weights;
} whole_tensor;

/* Each parameter goes to the rank with the fewest bytes so far. Variables may differ between ranks,
 * so rank 0 saves them all. */
static halay_status list_own_weights(const halay_optimizer *optimizer, buffer *tensors) {
  int ranks = optimizer->context->topology->size;
  size_t *assigned_bytes = calloc((size_t)ranks, sizeof *assigned_bytes);
  halay_status status = assigned_bytes ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
  for (size_t i = 0; i < optimizer->model.params.count && status == HALAY_OK; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    whole_tensor one = {source_of_param(param, param->data, param->length, param->dtype),
                        param->shape, param->ndim, .is_weights = true};
    for (int rank = 1; param->kind != PARAM_VARIABLE && rank < ranks; rank++)
      if (assigned_bytes[rank] < assigned_bytes[one.rank]) one.rank = rank;
    assigned_bytes[one.rank] += one.from.bytes;
    status = buffer_append(tensors, &one, sizeof one);
  }
  free(assigned_bytes);
  return status;
}

static halay_status list_attachment(const halay_context *context, const void *given,
                                    buffer *tensors) {
  static const char call[] = "halay_checkpoints_save_attached";
  halay_attachment one;
  size_t length = 0;
  TRY(sized_struct_read("halay_attachment", given, &one, sizeof one));
  REQUIRE_IN(call, one.name);
  TRY(safetensors_check_name(one.name));
  TRY(shape_read("attachment", one.name, one.shape, one.ndim, (int64_t[HALAY_MAX_DIMS]){0},
                 &length));
  if (!dtype_is_valid(one.dtype) || one.rank < 0 || one.rank >= context->topology->size)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: '%.1100s' has an unknown dtype or rank", call, one.name);
  bool is_read = length > 0 && one.rank == context->topology->rank;
  if (is_read) REQUIRE_IN(call, one.data);
  source from = {one.data,
                 length * dtype_bytes(one.dtype),
                 one.dtype,
                 one.allowed,
                 .is_on_host = !is_read || !context_device_holds(context, one.data),
                 .name = one.name};
  return buffer_append(tensors,
                       &(whole_tensor){from, one.shape, one.ndim, one.rank, one.is_weights},
                       sizeof(whole_tensor));
}

static halay_status list_tensors(const halay_optimizer *optimizer, const attachment_list *attached,
                                 buffer *tensors) {
  if (!attached) return list_own_weights(optimizer, tensors);
  if (attached->count > 0) REQUIRE_IN("halay_checkpoints_save_attached", attached->items);
  /* The array's stride is the size of the caller's struct, which may be another release's. */
  for (size_t i = 0; i < attached->count; i++)
    TRY(list_attachment(optimizer->context,
                        (const char *)attached->items + i * attached->items->size, tensors));
  return HALAY_OK;
}

/* The widest types come first, which aligns them all. */
static halay_status add_whole_tensors(builder *self, const buffer *tensors, bool are_weights) {
  const whole_tensor *all = (const whole_tensor *)tensors->data;
  for (size_t width = 8; width > 0; width /= 2)
    for (size_t i = 0; i < tensors->bytes / sizeof *all; i++)
      if (all[i].rank == self->optimizer->context->topology->rank &&
          all[i].is_weights == are_weights && dtype_bytes(all[i].from.dtype) == width)
        TRY(add_tensor(self, all[i].from.name, all[i].shape, all[i].ndim, all[i].from));
  return HALAY_OK;
}

static halay_status add_index(int ranks, const buffer *tensors, file_images *all) {
  json_t *files = json_object();
  json_int_t total = 0;
  for (size_t i = 0; i < tensors->bytes / sizeof(whole_tensor); i++) {
    const whole_tensor *one = (const whole_tensor *)tensors->data + i;
    char name[NAME_BYTES];
    if (!one->is_weights) continue;
    files = json_with_field(files, one->from.name,
                            json_string(shard_name("model", one->rank, ranks, name)));
    total += (json_int_t)one->from.bytes;
  }
  json_auto_t *index =
      json_pack("{s{sI} so}", "metadata", "total_size", total, "weight_map", files);
  char *text = json_to_text(index, JSON_INDENT(2));
  size_t bytes = text ? strlen(text) : 0;
  char *data = NULL;
  halay_status status = text ? add_image(all, WEIGHTS_INDEX_FILE, "index", bytes, &data)
                             : OUT_OF_MEMORY("a checkpoint");
  /* NOLINTNEXTLINE(bugprone-not-null-terminated-result): a file has no terminator */
  if (data) memcpy(data, text, bytes);
  free(text);
  return status;
}

static halay_status take_whole_tensors(const halay_optimizer *optimizer, const buffer *tensors,
                                       file_images *all) {
  const comm_topology *topology = optimizer->context->topology;
  char name[NAME_BYTES];
  builder file = begin_file(optimizer);
  TRY(end_file(&file, add_whole_tensors(&file, tensors, true), all,
               shard_name("model", topology->rank, topology->size, name), "weights"));
  if (topology->rank == 0 && topology->size > 1) TRY(add_index(topology->size, tensors, all));
  file = begin_file(optimizer);
  return end_file(&file, add_whole_tensors(&file, tensors, false), all,
                  shard_name("attachments", topology->rank, topology->size, name), "attachments");
}

/* A piece's name has its slot, first element and tensor but not its rank, so any number of ranks
 * can load it. */
static halay_status add_state(builder *self) {
  const halay_optimizer *optimizer = self->optimizer;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    for (state_piece piece = {0}; state_next_piece(param, true, &piece);)
      for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
        const float *state = section_at(optimizer, param->layout.section)->state[slot];
        if (!state) continue;
        int64_t length = (int64_t)(piece.end - piece.start);
        char name[HALAY_MAX_NAME_BYTES + 32];
        snprintf(name, sizeof name, "%s/%zu/%s", slot_name(param, slot), piece.start, param->name);
        TRY(add_tensor(self, name, &length, 1,
                       source_of_param(param, state + piece.stored, (size_t)length, HALAY_F32)));
      }
  }
  return HALAY_OK;
}

static halay_status add_blobs(builder *self, const blob *blobs) {
  for (const blob *one = blobs; one; one = one->hh.next)
    if (one->value.data)
      TRY(add_tensor(self, one->name, (int64_t[]){(int64_t)one->value.bytes}, 1,
                     (source){one->value.data, one->value.bytes, HALAY_U8, HALAY_ALLOW_NAN,
                              .is_on_host = true}));
  return HALAY_OK;
}

halay_status images_take(const halay_checkpoints *from, const attachment_list *attached,
                         file_images *result) {
  const halay_optimizer *optimizer = from->optimizer;
  const comm_topology *topology = optimizer->context->topology;
  char name[NAME_BYTES];
  result->count = result->floats.bytes = result->names.bytes = 0;
  for (size_t i = 0; i < optimizer->model.params.count; i++)
    TRY(safetensors_check_name(halay_param_name(optimizer->model.params.items[i])));
  buffer tensors = {0};
  halay_status status = list_tensors(optimizer, attached, &tensors);
  if (status == HALAY_OK) status = take_whole_tensors(optimizer, &tensors, result);
  free(tensors.data);
  TRY(status);
  builder file = begin_file(optimizer);
  TRY(end_file(&file, add_state(&file), result,
               shard_name("state", topology->rank, topology->size, name), "state"));
  if (topology->rank != 0) return HALAY_OK;
  file = begin_file(optimizer);
  return end_file(&file, add_blobs(&file, from->blobs), result, "blobs.safetensors", "blobs");
}

static bool has_only_allowed_values(const source *values) {
  size_t width = dtype_bytes(values->dtype);
  size_t length = values->bytes / width;
  if (values->dtype != HALAY_F64 && cpu_all_finite(values->memory, values->dtype, length))
    return true;
  reduce_spec widening = conversion(values->dtype, HALAY_F64, 1);
  double wide[256];
  for (size_t first = 0; first < length; first += LENGTH(wide)) {
    size_t count = min_size(LENGTH(wide), length - first);
    cpu_convert(&widening, &(segment){(const char *)values->memory + first * width, wide, count},
                1);
    for (size_t i = 0; i < count; i++)
      if (values->allowed == HALAY_ALLOW_FINITE ? !isfinite(wide[i]) : isnan(wide[i])) return false;
  }
  return true;
}

halay_status images_check_values(const file_images *self) {
  const source *all = (const source *)self->floats.data;
  const char *name = self->names.data;
  for (size_t i = 0; i < self->floats.bytes / sizeof *all; i++, name += strlen(name) + 1) {
    if (!has_only_allowed_values(&all[i]))
      return FAIL(HALAY_ERROR_NOT_FINITE,
                  "'%.1100s' or its optimizer state is not finite; load the latest checkpoint",
                  name);
  }
  return HALAY_OK;
}

void images_free(file_images *self) {
  for (size_t i = 0; i < LENGTH(self->files); i++)
    host_allocator.release(&host_allocator, self->files[i].data, self->files[i].capacity);
  free(self->floats.data);
  free(self->names.data);
  *self = (file_images){0};
}
