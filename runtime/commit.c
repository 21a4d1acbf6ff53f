/* A commit gives new tensors their memory and makes the plan. If it fails, nothing has changed. */

#include "core/device/dtype.h"
#include "core/os/machine.h"
#include "core/util.h"
#include "runtime/describe.h"
#include "runtime/step/checks/replicas.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/gpu/workspace.h"
#include "runtime/step/gradients.h"

#include <search.h>
#include <stdlib.h>

/* Tensors are committed in the order they were added, so the new ones end the list. */
static size_t first_uncommitted(const list *params) {
  size_t first = params->count;
  while (first > 0 && !((const halay_param *)params->items[first - 1])->is_committed) first--;
  return first;
}

/* ---- Checks that each rank makes alone. */

typedef struct extent {
  uintptr_t start, end;
  const halay_param *param;
  const char *part;
} extent;

static int compare_starts(const void *a, const void *b) {
  uintptr_t left = ((const extent *)a)->start;
  uintptr_t right = ((const extent *)b)->start;
  return (left > right) - (left < right);
}

/* For a search among extents that do not overlap each other. */
static int compare_overlap(const void *a, const void *b) {
  const extent *left = a;
  const extent *right = b;
  return (left->start >= right->end) - (left->end <= right->start);
}

/* Writes up to two extents, and returns how many. */
static size_t list_extents(const halay_param *param, extent *extents) {
  uintptr_t data = (uintptr_t)param->data;
  uintptr_t grad = (uintptr_t)param->grad;
  size_t bytes = param_bytes(param);
  size_t count = 0;
  if (data && bytes) extents[count++] = (extent){data, data + bytes, param, "data"};
  if (grad && bytes) extents[count++] = (extent){grad, grad + bytes, param, "gradient"};
  return count;
}

static halay_status refuse_overlap(const extent *one, const extent *other) {
  return FAIL(HALAY_ERROR_ARGUMENT,
              "the %s of '%s' overlaps the %s of '%s'; add a shared tensor only once", one->part,
              one->param->name, other->part, other->param->name);
}

/* The committed tensors' extents join the tree only once there is something to look up in it. */
static halay_status index_extents(halay_optimizer *optimizer, size_t end) {
  for (; optimizer->indexed_params < end; optimizer->indexed_params++) {
    extent parts[2];
    for (size_t i = list_extents(optimizer->params.items[optimizer->indexed_params], parts);
         i-- > 0;) {
      extent *copy = malloc(sizeof *copy);
      if (!copy) return OUT_OF_MEMORY("checking the tensors");
      *copy = parts[i];
      extent **node = tsearch(copy, &optimizer->extents, compare_overlap);
      if (!node || *node != copy) free(copy);
      if (!node) return OUT_OF_MEMORY("checking the tensors");
    }
  }
  return HALAY_OK;
}

/* `added` has the new tensors' extents. The earlier ones are known not to overlap each other. */
static halay_status find_overlap(halay_optimizer *optimizer, size_t first_new, extent *added,
                                 size_t count) {
  qsort(added, count, sizeof *added, compare_starts);
  for (size_t i = 1; i < count; i++)
    if (added[i].start < added[i - 1].end) return refuse_overlap(&added[i - 1], &added[i]);
  if (count > 0) TRY(index_extents(optimizer, first_new));
  for (size_t i = 0; i < count; i++) {
    extent **old = tfind(&added[i], &optimizer->extents, compare_overlap);
    if (old) return refuse_overlap(*old, &added[i]);
  }
  return HALAY_OK;
}

/* Tied weights adopted twice would be updated twice, by ranks that race. */
static halay_status check_overlaps(halay_optimizer *optimizer, size_t first_new) {
  extent *added = malloc((2 * (optimizer->params.count - first_new) + 1) * sizeof *added);
  if (!added) return OUT_OF_MEMORY("checking the tensors");
  size_t count = 0;
  for (size_t i = first_new; i < optimizer->params.count; i++)
    count += list_extents(optimizer->params.items[i], added + count);
  halay_status status = find_overlap(optimizer, first_new, added, count);
  free(added);
  return status;
}

/* What one rank needs for all the tensors, committed or not. */
static double model_bytes(const halay_optimizer *optimizer) {
  const comm_topology *topology = optimizer->context->topology;
  double share = optimizer->replicated
                     ? 1
                     : topology->shares[topology->rank + 1] - topology->shares[topology->rank];
  double bytes = optimizer->committed_bytes;
  for (size_t i = first_uncommitted(&optimizer->params); i < optimizer->params.count; i++) {
    const halay_param *param = optimizer->params.items[i];
    bytes += (double)param_bytes(param);
    if (param->kind == PARAM_VARIABLE) continue;
    /* SGD touches its state only if it has momentum. */
    int slots = 2 * has_slot(param, SLOT_V) + has_slot(param, SLOT_MASTER);
    bytes += (double)param_bytes(param) + (double)(param->length * sizeof(float)) * slots * share;
  }
  return bytes;
}

/* Linux grants memory that it does not have, and kills the process that touches it. */
static halay_status check_fits_in_memory(const halay_optimizer *optimizer) {
  const comm_topology *topology = optimizer->context->topology;
  double bytes = model_bytes(optimizer);
  double gib = (double)(1024 * MIB);
  double available = machine_memory_bytes();
  if (bytes * topology->local_size <= available) return HALAY_OK;
  return FAIL(
      HALAY_ERROR_RESOURCE,
      "the model needs %.1f GiB for each of this host's %d rank(s), but the job may use %.1f GiB",
      bytes / gib, topology->local_size, available / gib);
}

static halay_status check_locally(halay_optimizer *optimizer, uint64_t *digest) {
  if (optimizer->params.count == 0)
    return FAIL(HALAY_ERROR_ORDER, "halay_optimizer_commit: no tensor has been added");
  TRY(groups_check(optimizer));
  TRY(patterns_check_case(optimizer));
  TRY(gradients_check_none_waiting(optimizer, "halay_optimizer_commit"));
  if (!optimizer->context->gpu) TRY(check_fits_in_memory(optimizer));
  size_t first_new = first_uncommitted(&optimizer->params);
  TRY(check_overlaps(optimizer, first_new));
  return commit_digest(optimizer, first_new, digest);
}

static void describe_everything(const void *optimizer, mismatch_details *out) {
  describe_model(optimizer, out);
  describe_hyperparameters(optimizer, out);
}

/* ---- Memory and the plan. */

static halay_status add_section(halay_optimizer *optimizer, param_kind kind, halay_dtype type) {
  bool is_needed = false;
  size_t length = 0;
  for (size_t i = first_uncommitted(&optimizer->trained); i < optimizer->trained.count; i++) {
    halay_param *param = trained_at(optimizer, i);
    if (param->kind != kind || param->dtype != type) continue;
    param->section = optimizer->sections.count;
    length += plan_padded_length(param->length);
    is_needed = true;
  }
  if (!is_needed) return HALAY_OK;
  halay_context *context = optimizer->context;
  TRY(share_status(context->comm, list_reserve(&optimizer->sections)));
  section *made = NULL;
  section draft = {.dtype = type,
                   .flat_length = length,
                   .bucket_length = divide_up(optimizer->bucket_bytes, sizeof(float)),
                   .is_adopted = kind == PARAM_ADOPTED,
                   .may_stage =
                       kind == PARAM_ADOPTED || type != HALAY_F32 || optimizer->compression,
                   .keeps_tree = optimizer->reproducible};
  bool has_transport = context->gpu && context->gpu->transport;
  draft.wire_type = (has_transport ? gpu_wire_type : gradients_wire_type)(optimizer, &draft, false);
  TRY(section_create(context, draft, &made));
  return list_append(&optimizer->sections, made);
}

static halay_status add_sections(halay_optimizer *optimizer) {
  for (int type = 0; type < TRAINED_TYPES; type++) {
    TRY(add_section(optimizer, PARAM_OWNED, (halay_dtype)type));
    TRY(add_section(optimizer, PARAM_ADOPTED, (halay_dtype)type));
  }
  return HALAY_OK;
}

static halay_status extend_workspace(halay_optimizer *optimizer) {
  size_t first_tensor = optimizer->work.plan.tensor_count;
  size_t first_section = optimizer->work.plan.section_count;
  size_t tensors = optimizer->trained.count - first_tensor;
  size_t sections = optimizer->sections.count - first_section;
  size_t *lengths = calloc(2 * tensors + sections + 1, sizeof *lengths);
  if (!lengths) return OUT_OF_MEMORY("the plan");
  size_t *homes = lengths + tensors;
  size_t *bucket_lengths = homes + tensors;
  for (size_t i = 0; i < tensors; i++) {
    lengths[i] = trained_at(optimizer, first_tensor + i)->length;
    homes[i] = trained_at(optimizer, first_tensor + i)->section - first_section;
  }
  for (size_t i = 0; i < sections; i++)
    bucket_lengths[i] = section_at(optimizer, first_section + i)->bucket_length;
  halay_status status = workspace_extend(
      &optimizer->work, &(plan_input){.rank = optimizer->context->topology->rank,
                                      .size = optimizer->context->topology->size,
                                      .replicated = optimizer->replicated,
                                      .equal_shards = optimizer->context->gpu != NULL,
                                      .shares = optimizer->context->topology->shares,
                                      .tensor_count = tensors,
                                      .section_count = sections,
                                      .tensor_lengths = lengths,
                                      .tensor_sections = homes,
                                      .bucket_lengths = bucket_lengths});
  free(lengths);
  return status;
}

static void point_at_memory(const halay_optimizer *optimizer, plan *planned) {
  for (size_t i = first_uncommitted(&optimizer->trained); i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    const section *part = section_at(optimizer, param->section);
    kernel_tensor *tensor = &planned->tensors[i];
    tensor->weights = param->data;
    tensor->grad = param->grad;
    tensor->m = part->state[SLOT_M];
    tensor->v = part->state[SLOT_V];
    tensor->master = part->state[SLOT_MASTER];
    tensor->scratch = part->scratch;
    if (part->is_adopted) continue;
    tensor->weights = part->memory.memory + tensor->flat * dtype_bytes(param->dtype);
    tensor->grad = (char *)tensor->weights + part->grad_offset;
  }
}

static halay_status allocate_locally(halay_optimizer *optimizer, size_t first_new_section) {
  workspace *work = &optimizer->work;
  TRY(extend_workspace(optimizer));
  for (size_t i = first_new_section; i < optimizer->sections.count; i++)
    TRY(section_allocate(section_at(optimizer, i), &work->plan.sections[i],
                         !is_sgd(optimizer->algorithm)));
  const allocator *where = device_of(optimizer);
  for (size_t i = first_uncommitted(&optimizer->params); i < optimizer->params.count; i++) {
    halay_param *param = optimizer->params.items[i];
    if (param->kind != PARAM_VARIABLE || param->data) continue;
    TRY(where->allocate(where, param_bytes(param), param->name, &param->data));
    param->owns_data = true;
  }
  point_at_memory(optimizer, &work->plan);
  return optimizer->context->gpu ? gpu_workspace_create(optimizer, work) : HALAY_OK;
}

static void finish(halay_optimizer *optimizer, gpu_workspace *old_on_gpu) {
  workspace *work = &optimizer->work;
  if (old_on_gpu) gpu_workspace_take_events(work->on_gpu, old_on_gpu);
  gpu_workspace_free(old_on_gpu);
  work->has_checksum = false;
  optimizer->committed_bytes = model_bytes(optimizer);
  for (size_t i = first_uncommitted(&optimizer->params); i < optimizer->params.count; i++) {
    halay_param *param = optimizer->params.items[i];
    param->is_committed = true;
    if (param->kind == PARAM_VARIABLE) continue;
    param->data = work->plan.tensors[param->tensor].weights;
    param->grad = work->plan.tensors[param->tensor].grad;
  }
  replicas_mark_all(optimizer, true);
}

static halay_status commit(halay_optimizer *optimizer) {
  communicator *comm = optimizer->context->comm;
  uint64_t digest = 0;
  halay_status status = check_locally(optimizer, &digest);
  TRY(optimizer_check_call(optimizer, (call_check){.call = "halay_optimizer_commit",
                                                   .status = status,
                                                   .digest = digest,
                                                   .describe = describe_everything,
                                                   .argument = optimizer}));
  /* The tables are about to move. */
  TRY(clip_result_await(optimizer));
  TRY(clip_result_read_non_finite(optimizer));
  if (optimizer->context->gpu) TRY(gpu_connect(optimizer->context->gpu));
  if (optimizer->context->gpu) TRY(gpu_drain(optimizer->context->gpu));
  size_t old_sections = optimizer->sections.count;
  const workspace before = optimizer->work;
  status = add_sections(optimizer);
  if (status == HALAY_OK) status = share_status(comm, allocate_locally(optimizer, old_sections));
  if (status == HALAY_OK) {
    finish(optimizer, before.on_gpu);
    patterns_warn_of_idle(optimizer);
    return HALAY_OK;
  }
  workspace_truncate(&optimizer->work, &before);
  while (optimizer->sections.count > old_sections)
    section_free(optimizer->sections.items[--optimizer->sections.count]);
  return status;
}

halay_status halay_optimizer_commit(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context, commit(optimizer));
}
