/* The built-in callback that saves checkpoints. */
#include "callbacks/callbacks.h"

#include "runtime/checkpoint/save.h"

static halay_status on_event(void *user, const halay_event *event) {
  const halay_callbacks *callbacks = user;
  halay_checkpoints *checkpoints = event->optimizer->checkpoints;
  if (event->hook == HALAY_BATCH_END) return halay_checkpoints_save_if_due(checkpoints);
  if (event->hook == HALAY_EPOCH_END) {
    checkpoints->has_unsaved_changes |= !callbacks->is_interrupted;
    return save_has_interval(checkpoints) ? halay_checkpoints_save_if_due(checkpoints)
                                          : checkpoints_save_if_changed(checkpoints);
  }
  if (event->hook != HALAY_TRAIN_END) return HALAY_OK;
  /* A batch that has begun but has had no step must not be saved as done. */
  bool is_before_step =
      callbacks->phase == IN_BATCH && callbacks->last_event.steps_taken == event->steps_taken;
  if (!is_before_step) TRY(checkpoints_save_if_changed(checkpoints));
  return halay_checkpoints_wait(checkpoints);
}

halay_status halay_callbacks_add_checkpoint(halay_callbacks *callbacks,
                                            halay_checkpoints *checkpoints) {
  REQUIRE(callbacks);
  REQUIRE(checkpoints);
  if (checkpoints->optimizer != callbacks->last_event.optimizer)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the checkpoints are another optimizer's", __func__);
  checkpoints->has_callback = true;
  return callbacks_add_last(callbacks, on_event, callbacks);
}
