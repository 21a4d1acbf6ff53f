/* A list of short statements, such as "tensor 'w' of shape [3]". A call check compares the ranks'
 * lists, and quotes the first statement that differs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The size of the longest statement, with its terminator. Two must fit in an error message. */
enum { DETAIL_BYTES = 1536 };

typedef struct mismatch_details {
  char *text; /* strings, end to end; the owner frees it */
  size_t bytes, capacity;
  bool out_of_memory;
} mismatch_details;

__attribute__((format(printf, 2, 3))) void details_add(mismatch_details *self, const char *format,
                                                       ...);

/* Returns the statement that contains byte `position`, or "nothing more". */
const char *details_at(const mismatch_details *self, size_t position);
