#include "runtime/step/batch/batch.h"

halay_status batch_check_none_ready(const batch_state *self, const char *call) {
  if (self->status != BATCH_MARKED_READY) return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER,
              "%s: gradients have been marked ready, so halay_step must come first", call);
}

halay_status batch_check_empty(const batch_state *self, const char *call) {
  if (self->micro_batches == 0) return batch_check_none_ready(self, call);
  return FAIL(HALAY_ERROR_ORDER,
              "%s: accumulated gradients are waiting; call halay_step or halay_discard_batch first",
              call);
}

void batch_reset(batch_state *self, const list *trained) {
  for (size_t i = 0; self->status != BATCH_EMPTY && i < trained->count; i++) {
    halay_param *param = trained->items[i];
    param->batch.is_accumulated = param->batch.is_ready = false;
  }
  self->status = BATCH_EMPTY;
  self->use = BATCH_APPLY;
  self->micro_batches = self->total_micro_batches = self->first_micro_batch = 0;
  self->has_sample_weight = self->expects_equal_gradients = false;
}
