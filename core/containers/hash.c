#include "core/containers/hash.h"

#include "core/os/files.h"
#include "core/util.h"

#include <unistd.h>

#define XXH_INLINE_ALL /* so that users have one library fewer to link */
#include <xxhash.h>

uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}

halay_status hash_file(const char *path, uint64_t *hash, uint64_t *bytes) {
  int file = -1;
  TRY(file_open(path, &file, bytes));
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  halay_status status = HALAY_OK;
  char piece[64 * KIB];
  for (uint64_t at = 0; at < *bytes && status == HALAY_OK; at += sizeof piece) {
    size_t length = min_size(sizeof piece, *bytes - at);
    status = file_read_at(file, path, at, piece, length);
    if (status == HALAY_OK) XXH3_64bits_update(&state, piece, length);
  }
  close(file);
  *hash = XXH3_64bits_digest(&state);
  return status;
}
