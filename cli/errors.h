/* How the programs fail: with one clear message, and with all ranks ending together. */
#pragma once

#include <halay/halay.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Sets halay_last_error() and evaluates to false, so that a function can return it. */
#define fail(...) (halay_fail(HALAY_ERROR_ARGUMENT, __VA_ARGS__), false)

/* Prints halay_last_error() and ends the program. */
__attribute__((noreturn)) void exit_with_error(void);

/* Ends the program if a Halay call has failed. The launcher then ends the other ranks. */
void check(halay_status status);

/* Collective. Ends the program on all ranks unless `succeeded` is true on all of them. A failure
 * that all share is printed once. */
void check_all(halay_context *context, bool succeeded);

/* Calls calloc, and ends the program if there is no memory. */
void *allocate(size_t count, size_t size);

#ifdef __cplusplus
}
#endif
