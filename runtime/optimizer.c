#include "runtime/optimizer.h"

halay_context *halay_optimizer_context(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, NULL);
  return optimizer->context;
}

halay_status optimizer_check_ready(const halay_optimizer *optimizer, const char *call) {
  TRY(context_begin_call(optimizer->context, call));
  if (is_all_committed(optimizer)) return HALAY_OK;
  if (optimizer->model.params.count == 0)
    return FAIL(HALAY_ERROR_ORDER, "%s: add tensors and call halay_optimizer_commit first", call);
  return FAIL(HALAY_ERROR_ORDER,
              "%s: tensor '%s' needs halay_optimizer_commit first, or halay_optimizer_roll_back",
              call, halay_param_name(optimizer->model.params.items[optimizer->model.committed]));
}

halay_status halay_request_stop(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  stop_set_requested(&optimizer->stop);
  return HALAY_OK;
}

bool halay_should_stop(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, false);
  return optimizer->stop.is_agreed;
}

int64_t halay_optimizer_steps_taken(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, -1);
  return optimizer->steps.taken;
}
