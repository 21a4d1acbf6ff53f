/* Optimizer state as whole tensors, whatever the sharding.
 *
 * A rank that writes state may own only part of it, so what it writes waits in written_state until
 * a collective call has shown that all ranks wrote the same, or has broadcast it. */
#ifndef HALAY_RUNTIME_STATE_H
#define HALAY_RUNTIME_STATE_H

#include "collectives/facts.h"
#include "runtime/optimizer.h"

/* Copies from a whole slot the part that this rank holds. */
halay_status state_install(const halay_param *param, size_t slot, const float *values);

void state_describe_written(const halay_param *param, facts *out);
/* Installs what was written, once the ranks are known to agree on it. */
halay_status state_accept_written(halay_param *param);
void state_drop_written(halay_param *param);

#endif
