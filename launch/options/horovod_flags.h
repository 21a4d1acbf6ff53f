/* The flags of horovodrun and mpirun that halayrun takes under another name, ignores or refuses. */
#pragma once

#include <stdbool.h>

/* A flag with advice is refused. A flag with neither advice nor a flag of halayrun's is ignored,
 * because it tunes something that Halay does not have, or asks for what Halay always does. */
typedef struct foreign_flag {
  const char *name;
  const char *own_name; /* without its dashes; NULL if halayrun has no such flag */
  bool takes_value;     /* said only of an ignored flag */
  const char *advice;
} foreign_flag;

/* As horovodrun does, this also accepts the start of a long flag, and a short flag that has its
 * value attached, as in -np2. `argument` may be --name=value too. Sets `value` to the attached
 * value, or to NULL. Sets `found` to NULL for no such flag, and fails if several fit. */
bool find_foreign_flag(const char *argument, const foreign_flag **found, const char **value);
