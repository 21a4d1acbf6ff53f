#include "callbacks/callbacks.h"

#include <stdlib.h>
#include <string.h>

static halay_status insert_entry(halay_callbacks *callbacks, size_t index, callback_entry added) {
  if (callbacks->phase != BEFORE_TRAINING || callbacks->running_hook)
    return FAIL(HALAY_ERROR_ORDER, "callbacks must be added before halay_on_train_begin");
  TRY(list_reserve(&callbacks->entries));
  callback_entry *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a callback");
  *made = added;
  return list_insert(&callbacks->entries, index, made);
}

halay_status halay_callbacks_add(halay_callbacks *callbacks, halay_callback callback, void *user,
                                 void (*release)(void *user)) {
  REQUIRE(callbacks);
  REQUIRE(callback);
  return insert_entry(callbacks, callbacks->entries.count - callbacks->last_entries,
                      (callback_entry){callback, user, release});
}

halay_status callbacks_add_last(halay_callbacks *callbacks, halay_callback callback, void *user) {
  TRY(insert_entry(callbacks, callbacks->entries.count, (callback_entry){callback, user, NULL}));
  callbacks->last_entries++;
  return HALAY_OK;
}

halay_status callbacks_add_builtin(halay_callbacks *callbacks, halay_callback callback,
                                   const void *state, size_t bytes, void **copy) {
  void *made = malloc(bytes);
  if (!made) return OUT_OF_MEMORY("a callback");
  memcpy(made, state, bytes);
  halay_status status = halay_callbacks_add(callbacks, callback, made, free);
  if (status != HALAY_OK)
    free(made);
  else if (copy)
    *copy = made;
  return status;
}
