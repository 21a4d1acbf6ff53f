/* Short statements, such as "tensor 'w' of shape [3]", that ranks compare one by one. */
#ifndef HALAY_COLLECTIVES_COMM_MISMATCH_DETAILS_H
#define HALAY_COLLECTIVES_COMM_MISMATCH_DETAILS_H

#include <stdbool.h>
#include <stddef.h>

/* The longest fact, with its terminator; two fit in an error message. */
enum { FACT_BYTES = 1536 };

typedef struct facts {
  char *text; /* strings, end to end; the owner frees it */
  size_t bytes, capacity;
  bool out_of_memory;
} facts;

__attribute__((format(printf, 2, 3))) void facts_add(facts *self, const char *format, ...);

/* The fact that byte `position` belongs to, or "nothing more". */
const char *facts_at(const facts *self, size_t position);

#endif
