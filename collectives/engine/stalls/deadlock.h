/* Notices that every rank is waiting, and not for the same thing. This gives a warning and not an
 * error, because another thread of the program may yet submit what is missing. */
#pragma once

#include "collectives/engine/engine.h"

/* For a thread whose wait for `handle` has not moved for long. A round then tells the other ranks.
 */
void deadlock_note_blocked(op_engine *self, const halay_handle *handle);
/* Call this with the progress lock, after a global round that has made nothing ready. */
void deadlock_check(op_engine *self);
