/* cmocka, with assertions about Halay's statuses. */
#pragma once

#include <halay/halay.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define TEST(name) static void name(void **state __attribute__((unused)))

#define OK(call) check_status(call, HALAY_OK, "", __FILE__, __LINE__)
/* The message must match `text`, in which '*' stands for anything. */
#define FAILS(call, status, text) check_status(call, status, text, __FILE__, __LINE__)
#define NEAR(got, want, tolerance) check_near(got, want, tolerance, __FILE__, __LINE__)

void check_status(halay_status got, halay_status want, const char *text, const char *file,
                  int line);
void check_near(double got, double want, double tolerance, const char *file, int line);

/* Returns zeroed memory, or aborts. */
void *zeros(size_t count, size_t size);
