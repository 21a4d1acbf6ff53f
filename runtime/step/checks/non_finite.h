/* Steps that meet NaN or infinity, with no dynamic loss scale to skip them.
 *
 * A step that clips sees its whole gradient first, and is *dropped*: it changes nothing. Any other
 * finds out as it updates, and leaves the optimizer *ruined* until its weights and state are finite
 * again. The kernels record either where it happens, so one rank may know before the others. */
#ifndef HALAY_RUNTIME_STEP_CHECKS_NON_FINITE_H
#define HALAY_RUNTIME_STEP_CHECKS_NON_FINITE_H

#include "runtime/optimizer.h"

/* Collective, after a call's header, and before it saves weights or state. It waits for the GPU,
 * and fails on all ranks if the optimizer is ruined, or if some rank has not heard of a bad step.
 */
halay_status non_finite_check(halay_optimizer *optimizer);
/* Collective, at teardown. Fails only for a non-finite step that no call has returned yet. */
halay_status non_finite_check_unreported(halay_optimizer *optimizer);
/* On every rank, as it replaces all weights and state. */
halay_status non_finite_forget(halay_optimizer *optimizer);

/* ---- The parts, for a step. */

/* Whether this rank knows of a bad step that calls for non_finite_share. It never waits. */
bool non_finite_is_known(const halay_optimizer *optimizer);
/* Collective. non_finite_check, but it leaves the error to non_finite_report, which must follow if
 * `is_refused` becomes true. */
halay_status non_finite_share(halay_optimizer *optimizer, bool *is_refused);
/* The same on CPUs, for the step that has just run. */
halay_status non_finite_share_after_update(halay_optimizer *optimizer, bool *is_refused);
halay_status non_finite_report(halay_optimizer *optimizer, const char *call);

/* Local. Fails once for a dropped step that clip_result_await has found. */
halay_status non_finite_report_dropped(halay_optimizer *optimizer);

#endif
