#pragma once

#include "core/status.h"

#include <stddef.h>
#include <stdint.h>

/* Pass one result as the next seed to hash several pieces. */
uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed);

/* Gives hash_bytes of the file's contents with seed 0. Checkpoints store these hashes, so the
 * function, 64-bit XXH3, can never change. */
halay_status hash_file(const char *path, uint64_t *hash, uint64_t *bytes);
