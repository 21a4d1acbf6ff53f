/* An exclusive call is a collective call, such as a step, that has the global communicator to
 * itself. The engine orders it like any named operation. Once every rank has asked for it, the
 * engine grants it, and the calling thread holds the progress lock until the call ends. */
#pragma once

#include "collectives/engine/engine.h"

halay_status engine_begin_exclusive_call(op_engine *self, const char *call);
/* For a call that ranks make when their work is done, while one of them may still be saving. The
 * wait for the grant and the waits within the call warn, but have no deadline. */
halay_status engine_begin_exclusive_call_without_deadline(op_engine *self, const char *call);
/* Takes the call's status, and returns it with its error text intact. */
halay_status engine_end_exclusive_call(op_engine *self, halay_status status);

/* Within an exclusive call: whether some rank is in halay_join. */
bool engine_has_joined_ranks(const op_engine *self);

/* Announces to `set` that this rank has joined or left, and waits until all members have. A rank
 * that has left waits with no deadline. Meanwhile `serve` takes this rank's part in the others'
 * exclusive calls. A failure in `serve` ends the wait only if the communicator breaks. */
halay_status engine_join_or_leave(op_engine *self, process_set *set, member_state state,
                                  const char *call, halay_status (*serve)(void *argument),
                                  void *argument);
