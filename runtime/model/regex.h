/* POSIX extended expressions, limited to those that regcomp compiles quickly. */
#pragma once

#include "core/status.h"

#include <regex.h>

/* `flags` may be REG_ICASE. After a success, the caller calls regfree. */
halay_status regex_compile(regex_t *compiled, const char *pattern, int flags);
