/* Choosing by name, with an error that lists the choices. */
#ifndef HALAY_CORE_NAMES_H
#define HALAY_CORE_NAMES_H

#include "core/status.h"

/* Finds `name` among `names`, whose NULL entries are not on offer. `what` says what is chosen. */
halay_status names_find(const char *what, const char *name, const char *const *names, size_t count,
                        size_t *index);

#endif
