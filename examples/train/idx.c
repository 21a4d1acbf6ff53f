#include "examples/train/idx.h"

#include "cli/errors.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { UNSIGNED_BYTES = 8, MAX_ITEM_BYTES = 1 << 16, MAX_GIB = 16, READ_PIECE = 1 << 30 };
enum { FIRST_BUFFER_BYTES = 1 << 10 };

/* Returns the number of bytes read. gzread also reads files that are not compressed. */
static size_t read_bytes(gzFile file, uint8_t *bytes, size_t wanted) {
  size_t total = 0;
  while (total < wanted) {
    size_t piece = wanted - total < READ_PIECE ? wanted - total : READ_PIECE;
    int got = gzread(file, bytes + total, (unsigned)piece);
    if (got <= 0) break;
    total += (size_t)got;
  }
  return total;
}

static bool check_stream(gzFile file, const char *path) {
  int code = Z_OK;
  gzerror(file, &code);
  if (code == Z_OK) return true;
  if (code == Z_ERRNO) return fail("cannot read %s: %s", path, strerror(errno));
  if (code == Z_MEM_ERROR) return fail("out of memory for decoding %s", path);
  if (code == Z_BUF_ERROR) return fail("%s is cut off: its gzip stream ends early", path);
  return fail("%s is damaged: its gzip stream does not decode or fails its checksum", path);
}

static bool read_header(gzFile file, const char *path, int dimensions, idx_file *result) {
  uint8_t header[4 + 3 * 4] = {0};
  size_t header_bytes = 4 + 4 * (size_t)dimensions;
  size_t got = read_bytes(file, header, header_bytes);
  if (got < header_bytes && !check_stream(file, path)) return false;
  if (got >= 4 && (header[0] != 0 || header[1] != 0)) return fail("%s is not an IDX file", path);
  if (got >= 4 && header[2] != UNSIGNED_BYTES)
    return fail("%s holds IDX type 0x%02x, not unsigned bytes (0x08)", path, header[2]);
  if (got >= 4 && header[3] != dimensions)
    return fail("%s has %d dimension(s), but %s have %d", path, header[3],
                dimensions == 1 ? "labels" : "images", dimensions);
  if (got < header_bytes) return fail("%s is cut off: it ends inside its header", path);

  result->item_bytes = 1;
  for (size_t axis = 0; axis < (size_t)dimensions; axis++) {
    for (size_t i = 0; i < 4; i++)
      result->shape[axis] = result->shape[axis] << 8 | header[4 + 4 * axis + i];
    if (axis > 0) result->item_bytes *= result->shape[axis];
  }
  result->count = result->shape[0];
  if (result->count == 0 || result->item_bytes == 0) return fail("%s holds no data", path);
  if (result->item_bytes > MAX_ITEM_BYTES || result->count > INT32_MAX ||
      result->count * result->item_bytes > (size_t)MAX_GIB << 30)
    return fail("%s claims %zu items of %zu bytes; the limits are %d items, %d bytes each and %d "
                "GiB in all",
                path, result->count, result->item_bytes, INT32_MAX, MAX_ITEM_BYTES, MAX_GIB);
  return true;
}

/* The buffer grows as data arrives. A file that is shorter than its header claims is therefore
 * reported as cut off, and not as too large for the memory. */
static bool read_body(gzFile file, const char *path, idx_file *result) {
  size_t promised = result->count * result->item_bytes;
  size_t got = 0;
  for (size_t capacity = 0; got == capacity && got <= promised;) {
    capacity = capacity ? 2 * capacity : FIRST_BUFFER_BYTES;
    /* Asking for one byte more makes zlib reach, and check, the end of the stream. */
    if (capacity > promised) capacity = promised + 1;
    uint8_t *larger = realloc(result->bytes, capacity);
    if (!larger) return fail("out of memory for the %zu bytes of %s", promised, path);
    result->bytes = larger;
    got += read_bytes(file, larger + got, capacity - got);
  }
  if (!check_stream(file, path)) return false;
  if (got < promised)
    return fail("%s is cut off: its header promises %zu bytes, but %zu follow", path, promised,
                got);
  return got == promised ||
         fail("%s has more than the %zu bytes that its header promises", path, promised);
}

bool idx_read(const char *path, int dimensions, idx_file *result) {
  *result = (idx_file){0};
  gzFile file = gzopen(path, "rb");
  if (!file) return fail("cannot open %s: %s", path, strerror(errno));
  bool is_read = read_header(file, path, dimensions, result) && read_body(file, path, result);
  gzclose(file);
  return is_read;
}
