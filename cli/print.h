/* Output that a file's or a user's text cannot corrupt with control characters. */
#pragma once

#include <stdarg.h>
#include <stdio.h>

/* Formats like vprintf, then escapes control characters. The caller frees the result. */
char *escaped_vformat(const char *format, va_list values);

/* Prints one line and its newline, with control characters escaped. This is for every line that
 * holds a file's or a user's text. */
__attribute__((format(printf, 2, 3))) void print_line(FILE *file, const char *format, ...);
