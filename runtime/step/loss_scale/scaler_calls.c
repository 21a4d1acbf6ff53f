/* The public calls on an optimizer's loss scale, which may have to wait for the latest step. */
#include "core/sized_struct.h"
#include "runtime/step/clip_result.h"

halay_status halay_optimizer_set_loss_scale(halay_optimizer *optimizer,
                                            const halay_loss_scale *scale) {
  REQUIRE(optimizer);
  TRY(context_begin_call(optimizer->context, __func__));
  TRY(batch_check_empty(&optimizer->batch, __func__));
  TRY(clip_result_await(optimizer));
  TRY(loss_scale_read(scale, &optimizer->scaler.current));
  optimizer->scaler.skips_at_floor = 0;
  return HALAY_OK;
}

halay_status halay_optimizer_get_loss_scale(halay_optimizer *optimizer, halay_loss_scale *scale) {
  REQUIRE(optimizer);
  REQUIRE(scale);
  TRY(sized_struct_check("halay_loss_scale", scale));
  TRY(context_begin_call(optimizer->context, __func__));
  TRY(clip_result_await_if_skippable(optimizer));
  sized_struct_write(scale, &optimizer->scaler.current, sizeof optimizer->scaler.current);
  return HALAY_OK;
}
