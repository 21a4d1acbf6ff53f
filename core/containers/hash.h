#ifndef HALAY_CORE_CONTAINERS_HASH_H
#define HALAY_CORE_CONTAINERS_HASH_H

#include "core/status.h"

#include <stddef.h>
#include <stdint.h>

/* Pass one result as the next seed to hash several pieces. */
uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed);

/* The same as hash_bytes of its contents, with seed 0. Checkpoints hold these, so the function,
 * XXH3 of 64 bits, can never change. */
halay_status hash_file(const char *path, uint64_t *hash, uint64_t *bytes);

#endif
