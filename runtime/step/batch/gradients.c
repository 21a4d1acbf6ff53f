/* Micro-batches are summed in accumulators. Normally one holds the running sum. With `reproducible`
 * they form a stack, with one for each of the largest subtrees (sum_tree.h) that this rank has
 * finished, in order. */
#include "runtime/step/batch/gradients.h"

#include "core/util.h"
#include "runtime/memory.h"
#include "runtime/model/params.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/sampler/usage.h"
#include "runtime/step/launch.h"

/* `call` is a public function that would write to the gradients. */
static halay_status check_writable(const halay_optimizer *optimizer, const char *call) {
  TRY(optimizer_check_ready(optimizer, call));
  if (optimizer->layout.borrows_gradients)
    return FAIL(HALAY_ERROR_UNSUPPORTED, "%s: Halay never writes to borrowed gradients", call);
  return batch_check_none_ready(&optimizer->batch, call);
}

static halay_status zero_blocks(const halay_optimizer *optimizer, size_t first, size_t end) {
  return launch_across_types(optimizer, KERNEL_ZERO, first, end, optimizer->stream);
}

/* Zeroes the wanted gradients that this rank lacks, with one launch for each run of them. */
static halay_status zero_missing(const halay_optimizer *optimizer, size_t first, size_t end,
                                 const uint8_t *wanted) {
  const plan *planned = &optimizer->layout.plan;
  for (size_t block = first, next = 0; block < end; block = next) {
    size_t tensor = planned->blocks[block].tensor;
    next =
        min_size(planned->tensors[tensor].first_block + planned->tensors[tensor].block_count, end);
    if (!has_grad(trained_at(optimizer, tensor)) && (!wanted || wanted[tensor])) continue;
    TRY(zero_blocks(optimizer, first, block));
    first = next;
  }
  return zero_blocks(optimizer, first, end);
}

/* Makes the kernels skip the tensors that have nothing in the accumulators. The step overwrites
 * this table when it fills in its coefficients. */
static halay_status select_accumulated(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    optimizer->work.is_active[i] = trained_at(optimizer, i)->batch.is_accumulated;
    optimizer->work.tables.updates[i].coefficients_index =
        optimizer->work.is_active[i] ? 0 : NOT_UPDATED;
  }
  return memory_write(optimizer, optimizer->work.device.tables->updates,
                      optimizer->work.tables.updates,
                      optimizer->model.trained.count * sizeof(kernel_update));
}

/* Adds two float32 arrays of a section. A NULL `left` means the gradients, which become zero, and a
 * NULL `right` adds nothing. If `to` is NULL, the sum replaces the gradients. */
static halay_status add(halay_optimizer *optimizer, const section *part, size_t first, size_t end,
                        const void *left, const void *right, void *to) {
  kernel_op op = left ? KERNEL_PACK : KERNEL_PACK_AND_ZERO;
  kernel_args args = block_args(optimizer, to ? op : KERNEL_SUM, first, end);
  args.sources = (const void *const[]){left, right};
  args.source_count = right ? 2 : 1;
  args.destinations = &to;
  args.destination_count = to != NULL;
  args.source_type = args.destination_type = HALAY_F32;
  args.includes_frozen = part->dtype != HALAY_F32;
  return launch(optimizer, &args);
}

/* Sums the gradients and the used accumulators, from the top one down to `lowest`, and overwrites
 * them on the way. `to` is as for add. */
static halay_status add_stack(halay_optimizer *optimizer, const section *part, size_t first,
                              size_t end, int lowest, void *to) {
  const void *so_far = NULL;
  int index = used_accumulators(optimizer) - 1;
  for (; index > lowest; so_far = part->accumulators[index--])
    TRY(add(optimizer, part, first, end, so_far, part->accumulators[index],
            part->accumulators[index]));
  return add(optimizer, part, first, end, so_far,
             index == lowest ? part->accumulators[lowest] : NULL, to);
}

halay_status accumulators_add(halay_optimizer *optimizer, int from, int to) {
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    const plan_section *planned = &optimizer->layout.plan.sections[i];
    const section *part = section_at(optimizer, i);
    TRY(add(optimizer, part, planned->first_block, planned->end_block, part->accumulators[from],
            part->accumulators[to], part->accumulators[to]));
  }
  return HALAY_OK;
}

halay_status accumulators_allocate(halay_optimizer *optimizer, int count) {
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    section *part = section_at(optimizer, i);
    for (int index = 0; index < count; index++)
      if (!part->accumulators[index])
        TRY(part->device->allocate(part->device, accumulator_bytes(part), "accumulated gradients",
                                   &part->accumulators[index]));
  }
  return HALAY_OK;
}

/* A float32 tensor enters the accumulators only once it has a gradient, so a frozen one costs
 * nothing. A 16-bit tensor is always in them, since the step sends the accumulators. */
static halay_status start_accumulating(halay_param *param) {
  halay_optimizer *optimizer = param->optimizer;
  const section *part = section_at(optimizer, param->layout.section);
  size_t flat = optimizer->layout.plan.tensors[param->tensor].flat;
  for (int index = used_accumulators(optimizer); index-- > 0 && part->dtype == HALAY_F32;)
    TRY(part->device->zero(part->device, (float *)part->accumulators[index] + flat,
                           param->length * sizeof(float), optimizer->stream));
  param->batch.is_accumulated = true;
  return HALAY_OK;
}

halay_status accumulators_include_active(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    halay_param *param = trained_at(optimizer, i);
    if (optimizer->work.is_active[i] && !param->batch.is_accumulated)
      TRY(start_accumulating(param));
  }
  return select_accumulated(optimizer);
}

halay_status accumulators_take_gradients(halay_optimizer *optimizer) {
  int target = accumulators_for(optimizer, optimizer->batch.micro_batches + 1) - 1;
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    size_t first = optimizer->layout.plan.sections[i].first_block;
    size_t end = optimizer->layout.plan.sections[i].end_block;
    const section *part = section_at(optimizer, i);
    TRY(zero_missing(optimizer, first, end,
                     part->dtype == HALAY_F32 ? optimizer->work.is_active : NULL));
    TRY(add_stack(optimizer, part, first, end, target, part->accumulators[target]));
  }
  optimizer->batch.micro_batches++;
  return HALAY_OK;
}

halay_status halay_accumulate(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(check_writable(optimizer, __func__));
  TRY(accumulators_allocate(optimizer,
                            accumulators_for(optimizer, optimizer->batch.micro_batches + 1)));
  TRY(feeds_record_micro_batch(optimizer));
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    optimizer->work.is_active[i] = !trained_at(optimizer, i)->batch.lacks_grad;
  TRY(accumulators_include_active(optimizer));
  sampler_usage_note_accumulate(optimizer);
  optimizer->batch.status = BATCH_ACCUMULATING;
  return accumulators_take_gradients(optimizer);
}

/* The reciprocal of a total weight must be a normal float32. */
static const double min_sample_weight = 1e-30;
static const double max_sample_weight = 1e30;

halay_status halay_set_sample_weight(halay_optimizer *optimizer, double weight) {
  REQUIRE(optimizer);
  if (weight != 0 && !(weight >= min_sample_weight && weight <= max_sample_weight))
    return FAIL(HALAY_ERROR_ARGUMENT, "the sample weight is %g, but must be 0 or from %g to %g",
                weight, min_sample_weight, max_sample_weight);
  optimizer->batch.has_sample_weight = true;
  optimizer->batch.sample_weight = weight;
  return HALAY_OK;
}

halay_status halay_expect_equal_gradients(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  if (!optimizer->layout.borrows_gradients)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s needs the option borrows_gradients", __func__);
  optimizer->batch.expects_equal_gradients = true;
  return HALAY_OK;
}

halay_status halay_param_set_has_grad(halay_param *param, bool has_grad) {
  TRY(param_check_trained(param, __func__));
  if (param->batch.is_ready && has_grad == param->batch.lacks_grad)
    return FAIL(HALAY_ERROR_ORDER,
                "%s: the gradient of '%s' has been marked ready, so this must wait for halay_step",
                __func__, param->name);
  param->batch.lacks_grad = !has_grad;
  param->optimizer->batch.may_lack_gradients |= !has_grad;
  return HALAY_OK;
}

halay_status halay_zero_grad(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(check_writable(optimizer, __func__));
  return zero_blocks(optimizer, 0, optimizer->layout.plan.block_count);
}

halay_status halay_skip_batch(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  optimizer->batch.use = BATCH_SKIP;
  return HALAY_OK;
}

halay_status halay_discard_batch(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(batch_check_none_ready(&optimizer->batch, __func__));
  batch_use use = optimizer->batch.use;
  batch_reset(&optimizer->batch, &optimizer->model.trained);
  optimizer->batch.use = use; /* The other ranks have yet to learn of a skip. */
  return HALAY_OK;
}

bool gradients_mark_present(halay_optimizer *optimizer) {
  bool all = true;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    optimizer->work.is_active[i] = has_grad(param) || param->batch.is_accumulated;
    all &= optimizer->work.is_active[i];
  }
  return all;
}

halay_status gradients_complete(halay_optimizer *optimizer, size_t section_index,
                                size_t first_block, size_t end_block, const uint8_t *wanted) {
  if (optimizer->batch.may_lack_gradients && !optimizer->layout.borrows_gradients)
    TRY(zero_missing(optimizer, first_block, end_block, wanted));
  if (optimizer->batch.micro_batches == 0) return HALAY_OK;
  const section *part = section_at(optimizer, section_index);
  return add_stack(optimizer, part, first_block, end_block, 0,
                   gradients_accumulated(optimizer, part));
}

void *gradients_accumulated(const halay_optimizer *optimizer, const section *part) {
  if (part->dtype == HALAY_F32 || optimizer->batch.micro_batches == 0) return NULL;
  return part->accumulators[0];
}

halay_dtype gradients_wire_type(const halay_optimizer *optimizer, const section *part,
                                bool as_float32) {
  if (part->dtype != HALAY_F32 && !as_float32) return part->dtype;
  if (!optimizer->layout.compression) return HALAY_F32;
  return optimizer->layout.compression == HALAY_COMPRESS_F16 ? HALAY_F16 : HALAY_BF16;
}

/* A sum is rounded only on request, and never to float16, which it could overflow. */
halay_dtype gradients_sum_type(const halay_optimizer *optimizer, halay_dtype wire_type) {
  bool rounds = optimizer->layout.compression && wire_type == HALAY_BF16 &&
                optimizer->context->topology->host_count > 1;
  return rounds ? HALAY_BF16 : HALAY_F32;
}

halay_status gradients_store_local_sum(halay_optimizer *optimizer) {
  optimizer->work.is_summed = optimizer->batch.micro_batches > 0;
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    const plan_section *planned = &optimizer->layout.plan.sections[i];
    const void *own = gradients_accumulated(optimizer, section_at(optimizer, i));
    kernel_args args = block_args(optimizer, KERNEL_SUM, planned->first_block, planned->end_block);
    args.sources = &own;
    args.source_type = HALAY_F32;
    args.includes_frozen = true;
    if (own) TRY(launch(optimizer, &args));
  }
  return HALAY_OK;
}
