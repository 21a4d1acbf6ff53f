#include "core/hash.h"

#define XXH_INLINE_ALL /* so that users have one library fewer to link */
#include <xxhash.h>

uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}
