/* Submitting operations to the engine and waiting for them. A thread that waits makes the engine's
 * progress itself. While operations are outstanding and no thread waits, a background thread does;
 * with nothing outstanding, that thread sleeps. */
#pragma once

#include "collectives/engine/engine.h"

/* The engine becomes an owner of the handle, whose process_set must be set. With `is_awaited` the
 * caller promises to wait at once, which spares waking the background thread. */
halay_status engine_submit(op_engine *self, halay_handle *handle, bool is_awaited);
/* Returns whether the handle is done. */
bool engine_poll(op_engine *self, halay_handle *handle);
void engine_wait(op_engine *self, halay_handle *handle);
/* The wait of halay_wait_unless_needed. Returns its `is_needed`. */
bool engine_wait_unless_needed(op_engine *self, halay_handle *handle, const char *name);

/* Local. Ends the background thread. If the communicator is broken, outstanding operations fail. */
void engine_stop(op_engine *self);
