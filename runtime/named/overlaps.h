/* Finding operations of one group that would write over each other's tensors. */
#ifndef HALAY_RUNTIME_NAMED_OVERLAPS_H
#define HALAY_RUNTIME_NAMED_OVERLAPS_H

#include "collectives/engine/handle.h"

/* Fails if one operation's output overlaps another's input or output, because the result would
 * depend on which operations are fused. */
halay_status overlaps_check_group(const char *call, const halay_handle *group);

#endif
