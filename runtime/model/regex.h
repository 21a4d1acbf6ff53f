/* POSIX extended expressions, limited to those that regcomp compiles quickly. */
#ifndef HALAY_RUNTIME_MODEL_REGEX_H
#define HALAY_RUNTIME_MODEL_REGEX_H

#include "core/status.h"

#include <regex.h>

/* `flags` may be REG_ICASE. After a success, the caller calls regfree. */
halay_status regex_compile(regex_t *compiled, const char *pattern, int flags);

#endif
