/* Looks a name up in a list of choices, with an error that lists them. */
#pragma once

#include "core/status.h"

/* Skips NULL entries of `names`. `what` names the setting in the error. */
halay_status names_find(const char *what, const char *name, const char *const *names, size_t count,
                        size_t *index);
