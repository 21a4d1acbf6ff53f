/* Makes one call fail: the first that comes from the nth place in the library, counting places as
 * they are first reached. The linker routes the calls here; see CMakeLists.txt. */
#ifndef HALAY_TESTS_FAULTS_INJECTOR_H
#define HALAY_TESTS_FAULTS_INJECTOR_H

#include <stddef.h>

/* `family` is "memory", "MPI", "cuda" or "nccl". Place 0 is none. */
void injector_arm(const char *family, int site);
/* The function that has failed since, or NULL. */
const char *injector_failed_function(void);

/* Blocks that the library and Jansson have taken from the heap, and not given back. */
size_t injector_live_blocks(void);

#endif
