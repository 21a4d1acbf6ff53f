/* A commit gives new tensors their memory and makes the plan. If it fails, nothing has changed. */

#include "collectives/transport/gpu/connect.h"
#include "core/device/dtype.h"
#include "core/util.h"
#include "runtime/describe.h"
#include "runtime/model/addresses.h"
#include "runtime/model/groups.h"
#include "runtime/model/params.h"
#include "runtime/model/patterns.h"
#include "runtime/sharding/footprint.h"
#include "runtime/sharding/state.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/matrices/workspace.h"

#include <stdlib.h>

/* ---- Checks that each rank makes alone. */

static halay_status check_locally(halay_optimizer *optimizer, uint64_t *digest) {
  if (optimizer->model.params.count == 0)
    return FAIL(HALAY_ERROR_ORDER, "halay_optimizer_commit: no tensor has been added");
  TRY(groups_check(optimizer));
  for (size_t i = optimizer->model.committed; i < optimizer->model.params.count; i++)
    TRY(param_check_shape(optimizer->model.params.items[i]));
  TRY(patterns_check_case(optimizer));
  TRY(batch_check_empty(&optimizer->batch, "halay_optimizer_commit"));
  TRY(footprint_check(optimizer));
  TRY(addresses_check_new(&optimizer->model));
  return commit_digest(optimizer, digest);
}

static void describe_everything(const void *optimizer, mismatch_details *out) {
  describe_model(optimizer, out);
  describe_hyperparameters(optimizer, out);
}

/* ---- The strategy. Each rank's flags in the call check say whether it allows "hybrid". */

static void choose_strategy(halay_optimizer *optimizer) {
  const halay_context *context = optimizer->context;
  int rank_without_room = 0;
  while (rank_without_room < context->topology->size &&
         call_headers(context->comm)[rank_without_room].flags)
    rank_without_room++;
  bool has_hosts = context->topology->host_count > 1;
  bool is_hybrid = has_hosts && rank_without_room == context->topology->size;
  optimizer->layout.strategy = is_hybrid ? STRATEGY_HYBRID : STRATEGY_SHARDED;
  if (is_hybrid)
    LOG_ONCE(
        context, HALAY_LOG_INFO,
        "optimizer %u uses the strategy hybrid: each of the %d hosts keeps a copy of the state",
        optimizer->number, context->topology->host_count);
  else if (has_hosts)
    LOG_ONCE(context, HALAY_LOG_INFO,
             "optimizer %u uses the strategy sharded, since rank %d has too little memory for "
             "hybrid; new weights therefore cross the network after the backward pass",
             optimizer->number, rank_without_room);
}

static halay_status connect_holders(halay_optimizer *optimizer) {
  halay_context *context = optimizer->context;
  optimizer->layout.holders =
      holders_for(optimizer->layout.strategy, context->topology, context->topology->rank);
  if (!optimizer->layout.holders.shards_within_host || optimizer->model.committed > 0)
    return HALAY_OK;
  return local_comm_connect(&context->local, context->comm, context->gpu);
}

/* ---- Memory and the plan. */

static halay_status add_section(halay_optimizer *optimizer, const algorithm_descriptor *algorithm,
                                param_kind kind, halay_dtype type) {
  bool is_needed = false;
  size_t length = 0;
  for (size_t i = optimizer->layout.plan.tensor_count; i < optimizer->model.trained.count; i++) {
    halay_param *param = trained_at(optimizer, i);
    if (algorithm_of(param) != algorithm || param->kind != kind || param->dtype != type) continue;
    param->layout.section = optimizer->layout.sections.count;
    length += plan_padded_length(param->length);
    is_needed = true;
  }
  if (!is_needed) return HALAY_OK;
  halay_context *context = optimizer->context;
  TRY(share_status(context->comm, list_reserve(&optimizer->layout.sections)));
  section *made = NULL;
  section fields = {.algorithm = algorithm,
                    .dtype = type,
                    .flat_length = length,
                    .bucket_length = divide_up(optimizer->layout.bucket_bytes, sizeof(float)),
                    .is_adopted = kind == PARAM_ADOPTED,
                    .borrows_gradients = optimizer->layout.borrows_gradients,
                    .needs_scratch = needs_scratch(optimizer, algorithm, type),
                    .needs_fixed_order = optimizer->layout.reproducible};
  fields.may_stage =
      stages_gradients(&fields) || type != HALAY_F32 || optimizer->layout.compression;
  halay_dtype wire_type = optimizer->executor->wire_type(optimizer, &fields, false);
  TRY(section_create(context, fields, wire_type, &made));
  TRY(list_append(&optimizer->layout.sections, made));
  return optimizer->layout.holders.shards_within_host
             ? section_choose_local_transport(made, context)
             : HALAY_OK;
}

static halay_status add_sections(halay_optimizer *optimizer) {
  const list *algorithms = &optimizer->model.algorithms;
  for (int type = 0; type < TRAINED_TYPES; type++)
    for (size_t i = 0; i < algorithms->count; i++) {
      TRY(add_section(optimizer, algorithms->items[i], PARAM_OWNED, (halay_dtype)type));
      TRY(add_section(optimizer, algorithms->items[i], PARAM_ADOPTED, (halay_dtype)type));
    }
  return HALAY_OK;
}

static halay_status extend_plan(halay_optimizer *optimizer) {
  size_t first_tensor = optimizer->layout.plan.tensor_count;
  size_t first_section = optimizer->layout.plan.section_count;
  size_t tensors = optimizer->model.trained.count - first_tensor;
  size_t sections = optimizer->layout.sections.count - first_section;
  size_t *lengths = calloc(2 * tensors + sections + 1, sizeof *lengths);
  if (!lengths) return OUT_OF_MEMORY("the plan");
  size_t *section_indices = lengths + tensors;
  size_t *bucket_lengths = section_indices + tensors;
  for (size_t i = 0; i < tensors; i++) {
    lengths[i] = trained_at(optimizer, first_tensor + i)->length;
    section_indices[i] = trained_at(optimizer, first_tensor + i)->layout.section - first_section;
  }
  for (size_t i = 0; i < sections; i++)
    bucket_lengths[i] = section_at(optimizer, first_section + i)->bucket_length;
  halay_status status = plan_extend(
      &optimizer->layout.plan, &(plan_input){.rank = optimizer->context->topology->rank,
                                             .size = optimizer->context->topology->size,
                                             .first_held = optimizer->layout.holders.held.first,
                                             .end_held = optimizer->layout.holders.held.end,
                                             .equal_shards = optimizer->context->gpu != NULL,
                                             .shares = optimizer->context->topology->shares,
                                             .tensor_count = tensors,
                                             .section_count = sections,
                                             .tensor_lengths = lengths,
                                             .tensor_sections = section_indices,
                                             .bucket_lengths = bucket_lengths});
  free(lengths);
  return status;
}

static void point_at_memory(const halay_optimizer *optimizer, plan *planned, size_t first) {
  for (size_t i = first; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    const section *part = section_at(optimizer, param->layout.section);
    kernel_tensor *tensor = &planned->tensors[i];
    tensor->weights = param->data;
    tensor->grad = param->grad;
    tensor->m = part->state[SLOT_M];
    tensor->v = part->state[SLOT_V];
    tensor->master = part->state[SLOT_MASTER];
    tensor->scratch = part->scratch;
    if (part->is_adopted) continue;
    tensor->weights = part->memory.memory + tensor->flat * dtype_bytes(param->dtype);
    if (!part->borrows_gradients) tensor->grad = (char *)tensor->weights + part->grad_offset;
  }
}

static halay_status allocate_locally(halay_optimizer *optimizer, const plan *before,
                                     matrix_workspace **matrices) {
  plan *planned = &optimizer->layout.plan;
  TRY(extend_plan(optimizer));
  /* Only equal shards have more norm indices than blocks. */
  if (planned->equal_shards) plan_assign_norm_indices(planned);
  TRY(workspace_extend(&optimizer->work, before, planned));
  for (size_t i = before->section_count; i < planned->section_count; i++)
    TRY(section_allocate(section_at(optimizer, i), &planned->sections[i]));
  for (size_t i = optimizer->model.committed; i < optimizer->model.params.count; i++)
    TRY(param_allocate_variable(optimizer->model.params.items[i]));
  point_at_memory(optimizer, planned, before->tensor_count);
  TRY(matrix_workspace_create(optimizer, matrices));
  return optimizer->executor->extend ? optimizer->executor->extend(optimizer) : HALAY_OK;
}

static void finish(halay_optimizer *optimizer) {
  const kernel_tensor *tensors = optimizer->layout.plan.tensors;
  optimizer->layout.committed_bytes = footprint_bytes(optimizer, optimizer->layout.strategy);
  for (size_t i = optimizer->model.committed; i < optimizer->model.params.count; i++) {
    halay_param *param = optimizer->model.params.items[i];
    if (param->kind == PARAM_VARIABLE)
      param_commit(param, param->data, NULL);
    else
      param_commit(param, tensors[param->tensor].weights, tensors[param->tensor].grad);
  }
  state_mark_all(optimizer, true);
  patterns_warn_of_unmatched(optimizer);
}

static void undo(shard_layout *layout, const plan *before, sharding_strategy wanted) {
  layout->strategy = wanted;
  while (layout->sections.count > before->section_count)
    section_free(layout->sections.items[--layout->sections.count]);
  if (!before->ranks) {
    plan_free(&layout->plan);
    return;
  }
  plan_truncate(&layout->plan, before);
  plan_assign_norm_indices(&layout->plan);
}

static halay_status prepare_device(halay_optimizer *optimizer) {
  gpu_context *gpu = optimizer->context->gpu;
  if (gpu) TRY(gpu_connect(gpu));
  TRY(connect_holders(optimizer));
  /* The commit will move the kernels' tables, so their results are read first. */
  TRY(clip_result_await(optimizer));
  TRY(clip_result_read_non_finite(optimizer));
  return gpu ? gpu_drain(gpu) : HALAY_OK;
}

static halay_status commit(halay_optimizer *optimizer) {
  communicator *comm = optimizer->context->comm;
  uint64_t digest = 0;
  halay_status status = check_locally(optimizer, &digest);
  const sharding_strategy wanted = optimizer->layout.strategy;
  bool allows_hybrid = wanted == STRATEGY_AUTO && footprint_allows_hybrid(optimizer);
  TRY(optimizer_check_call(optimizer, (call_check){.call = "halay_optimizer_commit",
                                                   .status = status,
                                                   .digest = digest,
                                                   .describe = describe_everything,
                                                   .argument = optimizer,
                                                   .flags = allows_hybrid}));
  if (wanted == STRATEGY_AUTO) choose_strategy(optimizer);
  const plan before = optimizer->layout.plan;
  matrix_workspace *matrices = NULL;
  status = prepare_device(optimizer);
  if (status == HALAY_OK) status = add_sections(optimizer);
  if (status == HALAY_OK)
    status = share_status(comm, allocate_locally(optimizer, &before, &matrices));
  if (status == HALAY_OK)
    finish(optimizer);
  else
    undo(&optimizer->layout, &before, wanted);
  workspace_end_commit(&optimizer->work, &optimizer->layout.plan, status == HALAY_OK);
  matrix_workspace_end_commit(optimizer, matrices, status == HALAY_OK);
  if (optimizer->executor->end_commit)
    optimizer->executor->end_commit(optimizer, status == HALAY_OK);
  return status;
}

halay_status halay_optimizer_commit(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context, commit(optimizer));
}
