/* Making the ranks' copies of a model equal, and checking that they are. */
#ifndef HALAY_RUNTIME_STEP_CHECKS_REPLICAS_H
#define HALAY_RUNTIME_STEP_CHECKS_REPLICAS_H

#include "runtime/optimizer.h"

/* Collective. Compares the ranks' written weights, written state and update counts, by a checksum
 * that the device takes. Then the written state takes effect, and the master weights follow. */
halay_status replicas_check(halay_optimizer *optimizer);
/* For a step with no such check. The next update would overwrite 16-bit weights that the program
 * has written without a mark, so this looks for them. It reads only the start of each block, since
 * reading all weights would slow every step. */
halay_status replicas_probe_weights(halay_optimizer *optimizer);
/* Collective. Hashes every tensor on the host, which is slow, and names the first that differs. */
halay_status replicas_compare_all(halay_optimizer *optimizer);
/* Says that every parameter has been written since the last check, or that none has. */
void replicas_mark_all(halay_optimizer *optimizer, bool is_written);

#endif
