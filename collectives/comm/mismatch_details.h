/* Short statements, such as "tensor 'w' of shape [3]", that ranks compare one by one. */
#ifndef HALAY_COLLECTIVES_COMM_MISMATCH_DETAILS_H
#define HALAY_COLLECTIVES_COMM_MISMATCH_DETAILS_H

#include <stdbool.h>
#include <stddef.h>

/* The longest fact, with its terminator; two fit in an error message. */
enum { DETAIL_BYTES = 1536 };

typedef struct mismatch_details {
  char *text; /* strings, end to end; the owner frees it */
  size_t bytes, capacity;
  bool out_of_memory;
} mismatch_details;

__attribute__((format(printf, 2, 3))) void details_add(mismatch_details *self, const char *format,
                                                       ...);

/* The fact that byte `position` belongs to, or "nothing more". */
const char *details_at(const mismatch_details *self, size_t position);

#endif
