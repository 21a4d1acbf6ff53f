#include "runtime/step/loss_scale/overflow.h"

#include "runtime/step/clip_result.h"
#include "runtime/step/launch.h"

#include <inttypes.h>
#include <math.h>

#define AFTER_SKIPS                                                                                \
  "is not finite, after %" PRId64 " skipped steps in a row with the loss scale at its floor of %g"

halay_status overflow_check_own_gradients(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->model.trained.count && !optimizer->batch.has_joined; i++) {
    const halay_param *param = trained_at(optimizer, i);
    const section *part = section_at(optimizer, param->layout.section);
    int64_t length = (int64_t)param->length;
    halay_array arrays[MAX_ACCUMULATORS + 1] = {{param->grad, length, param->dtype}};
    size_t count = has_grad(param);
    for (int index = used_accumulators(optimizer); index-- > 0 && param->batch.is_accumulated;)
      arrays[count++] =
          (halay_array){(float *)part->accumulators[index] + optimizer->layout.plan.tensors[i].flat,
                        length, HALAY_F32};
    bool is_finite = true;
    TRY(halay_all_finite(optimizer->context, arrays, count, &is_finite, optimizer->stream));
    if (!is_finite)
      return FAIL(HALAY_ERROR_NOT_FINITE, "halay_step: rank %d's gradient of '%s' " AFTER_SKIPS,
                  optimizer->context->topology->rank, param->name, optimizer->scaler.skips_at_floor,
                  optimizer->scaler.current.scale);
  }
  return HALAY_OK;
}

halay_status overflow_check_sum(halay_optimizer *optimizer) {
  TRY(clip_result_await(optimizer));
  if (!optimizer->steps.report.skipped || isfinite(optimizer->steps.report.grad_norm))
    return HALAY_OK;
  TRY(download_norms(optimizer));
  const workspace *work = &optimizer->work;
  const kernel_block *block = optimizer->layout.plan.blocks;
  while (block + 1 < optimizer->layout.plan.blocks + optimizer->layout.plan.block_count &&
         (!work->is_active[block->tensor] ||
          isfinite(work->tables.norms[block->norm_index].direction)))
    block++;
  return FAIL(HALAY_ERROR_NOT_FINITE,
              "halay_step: the sum of the ranks' gradients of '%s' " AFTER_SKIPS,
              trained_at(optimizer, block->tensor)->name, optimizer->scaler.skips_at_floor - 1,
              optimizer->scaler.current.scale);
}
