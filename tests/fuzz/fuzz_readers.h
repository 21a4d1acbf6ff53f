#pragma once

#include <stddef.h>
#include <stdint.h>

/* Aborts on a fault. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);
void fuzz_end(void);
