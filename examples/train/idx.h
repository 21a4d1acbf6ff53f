/* IDX files of unsigned bytes, as MNIST and its relatives use, gzipped or not. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct idx_file {
  uint32_t shape[3];
  size_t count, item_bytes; /* shape[0], and the product of the rest */
  uint8_t *bytes;           /* the caller frees it, also after a failure */
} idx_file;

/* `dimensions` is 1 for labels and 3 for images. Returns false on failure; then halay_last_error()
 * names the file and the cause. */
bool idx_read(const char *path, int dimensions, idx_file *result);
