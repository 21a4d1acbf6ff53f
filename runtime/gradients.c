/* Micro-batches are summed in accumulators. Normally one holds the running sum. With `reproducible`
 * they form a binary counter: level k holds the sum of 2^k micro-batches, so that they are added in
 * the same pairwise tree as ranks are. */
#include "runtime/gradients.h"

#include "runtime/launch.h"

#define NO_LEVEL (-1)

static uint64_t occupied_levels(const halay_optimizer *optimizer) {
  return optimizer->reproducible ? optimizer->micro_batches : optimizer->micro_batches > 0;
}

static halay_status zero_grad(const halay_param *param) {
  return device_of(param->optimizer)
      ->zero(param->grad, param_bytes(param), param->optimizer->stream);
}

/* Points the kernels at the tensors that have something in the accumulators. */
static void select_accumulated(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->trained.count; i++)
    optimizer->work.tables.updates[i].rule = trained_at(optimizer, i)->is_accumulated ? 0 : NO_RULE;
}

/* Adds level `from` to the gradients, then moves the result to level `to`. Either may be absent. */
static halay_status combine(halay_optimizer *optimizer, int from, int to) {
  for (size_t i = 0; i < optimizer->sections.count; i++) {
    void **accumulators = section_at(optimizer, i)->accumulators;
    const void *sources[] = {from == NO_LEVEL ? NULL : accumulators[from], NULL};
    kernel_job job = section_job(optimizer, i, to == NO_LEVEL ? KERNEL_SUM : KERNEL_STASH);
    job.sources = sources;
    job.source_count = from == NO_LEVEL ? 1 : 2;
    job.destinations = to == NO_LEVEL ? NULL : &accumulators[to];
    job.destination_count = to != NO_LEVEL;
    TRY(launch(optimizer, &job));
  }
  return HALAY_OK;
}

static halay_status allocate_level(halay_optimizer *optimizer, int level) {
  for (size_t i = 0; i < optimizer->sections.count; i++) {
    section *part = section_at(optimizer, i);
    if (!part->accumulators[level])
      TRY(part->device->allocate(part->flat_bytes, "accumulated gradients",
                                 &part->accumulators[level]));
  }
  return HALAY_OK;
}

/* A tensor stays out of the accumulators until it has a gradient, so frozen ones cost nothing. */
static halay_status join_accumulation(halay_param *param) {
  halay_optimizer *optimizer = param->optimizer;
  const section *part = section_at(optimizer, param->section);
  size_t flat = optimizer->work.plan.tensors[param->tensor].flat;
  for (uint64_t levels = occupied_levels(optimizer); levels; levels &= levels - 1)
    TRY(part->device->zero((float *)part->accumulators[__builtin_ctzll(levels)] + flat,
                           param->length * sizeof(float), optimizer->stream));
  param->is_accumulated = true;
  return HALAY_OK;
}

halay_status halay_accumulate(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(optimizer_check_ready(optimizer, __func__));
  int target = optimizer->reproducible ? __builtin_ctzll(~optimizer->micro_batches) : 0;
  TRY(allocate_level(optimizer, target));
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    halay_param *param = trained_at(optimizer, i);
    if (param->has_grad && !param->is_accumulated) TRY(join_accumulation(param));
    if (!param->has_grad && param->is_accumulated) TRY(zero_grad(param));
  }
  select_accumulated(optimizer);
  int carries = optimizer->reproducible ? target : (int)occupied_levels(optimizer);
  for (int level = 0; level < carries - 1; level++) TRY(combine(optimizer, level, NO_LEVEL));
  TRY(combine(optimizer, carries > 0 ? carries - 1 : NO_LEVEL, target));
  optimizer->micro_batches++;
  return HALAY_OK;
}

static void forget_micro_batches(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->trained.count; i++)
    trained_at(optimizer, i)->is_accumulated = false;
  optimizer->micro_batches = 0;
}

halay_status halay_zero_grad(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(optimizer_check_ready(optimizer, __func__));
  for (size_t i = 0; i < optimizer->trained.count; i++) TRY(zero_grad(trained_at(optimizer, i)));
  return HALAY_OK;
}

halay_status halay_discard_batch(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  forget_micro_batches(optimizer);
  optimizer->has_sample_weight = false;
  return HALAY_OK;
}

bool gradients_mark_present(halay_optimizer *optimizer) {
  bool all = true;
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    optimizer->work.is_active[i] = param->has_grad || param->is_accumulated;
    all &= optimizer->work.is_active[i];
  }
  return all;
}

halay_status gradients_finish(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->trained.count; i++)
    if (optimizer->work.is_active[i] && !trained_at(optimizer, i)->has_grad)
      TRY(zero_grad(trained_at(optimizer, i)));
  if (optimizer->micro_batches == 0) return HALAY_OK;
  select_accumulated(optimizer);
  for (uint64_t levels = occupied_levels(optimizer); levels; levels &= levels - 1)
    TRY(combine(optimizer, __builtin_ctzll(levels), NO_LEVEL));
  forget_micro_batches(optimizer);
  return HALAY_OK;
}
