#ifndef HALAY_CORE_HASH_H
#define HALAY_CORE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* Pass one result as the next seed to hash several pieces. */
uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed);

#endif
