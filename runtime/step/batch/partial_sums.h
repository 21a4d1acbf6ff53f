/* Makes `reproducible` hold when the ranks' numbers of micro-batches are not a power of two.
 *
 * A step adds the ranks' gradients pairwise, which continues the micro-batches' tree (sum_tree.h)
 * only if rank r has the r-th subtree of one length. So each rank first sends the sum of each
 * subtree that it has computed to the rank that should have it. With 8 micro-batches on 3 ranks:
 *
 *   computed:  rank 0 has 0+1 and 2;   rank 1 has 3 and 4+5;     rank 2 has 6+7
 *   regrouped: rank 0 has (0+1)+(2+3); rank 1 has (4+5)+(6+7);   rank 2 has zeros */
#pragma once

#include "runtime/optimizer.h"

bool partial_sums_need_exchange(const halay_optimizer *optimizer);
/* Local, before the step's header. Checks this rank's count of micro-batches, and allocates. */
halay_status partial_sums_prepare(halay_optimizer *optimizer);
/* Collective. Fails unless all ranks have given halay_set_micro_batches the same number. */
halay_status partial_sums_check_total(const halay_optimizer *optimizer);
/* Collective, after the header. */
halay_status partial_sums_regroup(halay_optimizer *optimizer);
