/* Fault injection: makes the first call from one call site fail. Sites are numbered from 1, in the
 * order in which they are first reached. CMakeLists.txt has the linker route the calls here. */
#pragma once

#include <stddef.h>

/* `family` is "memory", "MPI", "cuda" or "nccl". With site 0, no call fails. */
void injector_arm(const char *family, int site);
/* Returns the name of the function that was made to fail since injector_arm, or NULL. */
const char *injector_failed_function(void);

/* Counts the heap blocks that the library and its JSON parser have allocated and not freed. */
size_t injector_live_blocks(void);
