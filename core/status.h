/* The place that fails writes the message; its callers only pass the status upward. */
#pragma once

#include <halay/status.h>
#include <stddef.h>
#include <stdint.h>

/* This is enough for two tensor names of the greatest length and the sentence around them. */
enum { ERROR_TEXT_BYTES = 4096 };

/* Calls halay_fail in a way that lets the compiler and the analyzer see the resulting status. */
#define FAIL(status, ...) (halay_fail(status, __VA_ARGS__), (status))

/* Returns how many times this thread has set the error text. */
uint64_t failure_count(void);

#define TRY(call)                                                                                  \
  do {                                                                                             \
    halay_status tried = (call);                                                                   \
    if (tried != HALAY_OK) return tried;                                                           \
  } while (0)

#define REQUIRE_IN(function, pointer)                                                              \
  do {                                                                                             \
    if (!(pointer)) return FAIL(HALAY_ERROR_ARGUMENT, "%s: '%s' is NULL", function, #pointer);     \
  } while (0)

#define REQUIRE(pointer) REQUIRE_IN(__func__, pointer)

/* As REQUIRE, for calls that return a value instead of a status. */
#define REQUIRE_OR(pointer, fallback)                                                              \
  do {                                                                                             \
    if (!(pointer)) {                                                                              \
      halay_fail(HALAY_ERROR_ARGUMENT, "%s: '%s' is NULL", __func__, #pointer);                    \
      return fallback;                                                                             \
    }                                                                                              \
  } while (0)

/* If `status` is a failure, puts `place`, such as a file's path, in front of the error text. */
static inline halay_status prefix_error(const char *place, halay_status status) {
  return status == HALAY_OK ? status : FAIL(status, "%.2000s: %s", place, halay_last_error());
}

#define OUT_OF_MEMORY(what) FAIL(HALAY_ERROR_RESOURCE, "out of memory for %s", what)
