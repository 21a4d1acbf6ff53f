/* The flags of horovodrun and mpirun that halayrun takes under another name, ignores or refuses. */
#pragma once

#include <stdbool.h>

/* A flag with advice is refused. A flag without is ignored, because it tunes something that Halay
 * does not have, or asks for what Halay always does. */
typedef struct unsupported_flag {
  const char *pattern;
  bool takes_value;
  const char *advice;
} unsupported_flag;

/* Returns NULL unless the flag is one that horovodrun has and halayrun lacks. */
const unsupported_flag *find_unsupported_flag(const char *name);
/* Returns "num-proc" for both "-np" and "--num-proc", and "" for an unknown short flag. */
const char *flag_long_name(const char *name);
