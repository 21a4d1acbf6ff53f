/* Steps that meet NaN or infinity, with no dynamic loss scale to skip them.
 *
 * A step that clips sees its whole gradient first, so it is skipped and changes nothing. Any other
 * step finds out as it updates, and leaves non-finite weights or state; steps then fail until the
 * program has replaced those. The kernels record either case where it happens, so one rank may know
 * before the others. */
#pragma once

#include "runtime/optimizer.h"

/* Collective. A call that saves weights or state makes this check after its header. It waits for
 * the GPU. It fails on all ranks if the weights are bad, or if some rank has yet to report a bad
 * step. */
halay_status non_finite_check(halay_optimizer *optimizer);
/* Collective, at teardown. Fails only for a non-finite step that no call has returned yet. */
halay_status non_finite_check_unreported(halay_optimizer *optimizer);
/* Every rank calls this when it replaces all weights and state. */
halay_status non_finite_forget(halay_optimizer *optimizer);

/* ---- A step uses the parts of non_finite_check separately. */

/* Whether this rank knows of a bad step that calls for non_finite_share. It never waits. */
bool non_finite_is_known(const halay_optimizer *optimizer);
/* Collective. Shares the ranks' records. If `is_refused` becomes true, the caller must return
 * non_finite_report's error. */
halay_status non_finite_share(halay_optimizer *optimizer, bool *is_refused);
/* On CPUs, this shares the records of the step that has just run. */
halay_status non_finite_share_after_update(halay_optimizer *optimizer, bool *is_refused);
halay_status non_finite_report(halay_optimizer *optimizer, const char *call);

/* Local. Fails once for a skipped step that clip_result_await has found. */
halay_status non_finite_report_skipped(halay_optimizer *optimizer);
