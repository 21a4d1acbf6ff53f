#ifndef HALAY_TESTS_FUZZ_READERS_H
#define HALAY_TESTS_FUZZ_READERS_H

#include <stddef.h>
#include <stdint.h>

/* Aborts on a fault. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);
void fuzz_end(void);

#endif
