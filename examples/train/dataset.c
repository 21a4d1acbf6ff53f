#include "examples/train/dataset.h"

#include "cli/errors.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

enum { PATH_BYTES = PATH_MAX + NAME_MAX + 2 };

/* Download sites name the files differently: in prefix, in case, in dots or dashes, and in "t10k"
 * or "test". */
static bool is_named_like(const char *name, bool is_test, const char *content) {
  char pattern[128];
  snprintf(pattern, sizeof pattern, "*%s[-_.]%s[-_.]idx*([-_.0-9])?(ubyte)?(.gz)",
           is_test ? "@(t10k|test)" : "train", content);
  return fnmatch(pattern, name, FNM_EXTMATCH | FNM_CASEFOLD | FNM_PERIOD) == 0;
}

static bool is_archive_of(const char *archive, const char *plain) {
  size_t length = strlen(plain);
  return strncmp(archive, plain, length) == 0 && strcasecmp(archive + length, ".gz") == 0;
}

/* Keeps one matching file in `path`. Of a file and its own .gz, the unpacked one wins. Any other
 * two matches are an error. */
static bool take_candidate(char path[PATH_BYTES], const char *candidate) {
  if (is_archive_of(candidate, path)) return true;
  if (path[0] && !is_archive_of(path, candidate))
    return fail("both %s and %s could be meant; keep one data set in a folder", path, candidate);
  snprintf(path, PATH_BYTES, "%s", candidate);
  return true;
}

/* Leaves `path` empty if no file matches. Archivers often unpack a file into a folder of the same
 * name, so a matching folder's path is put in `inner`. */
static bool search(const char *folder, bool is_test, const char *content, char path[PATH_BYTES],
                   char inner[PATH_BYTES]) {
  DIR *listing = opendir(folder);
  if (!listing)
    return fail("cannot open the data folder %s: %s; --data takes a folder of IDX files, by "
                "default that of Debian's dataset-fashion-mnist",
                folder, strerror(errno));
  bool is_unambiguous = true;
  for (const struct dirent *entry; is_unambiguous && (entry = readdir(listing));) {
    char candidate[PATH_BYTES];
    struct stat info;
    if (snprintf(candidate, sizeof candidate, "%s/%s", folder, entry->d_name) >= PATH_BYTES)
      continue;
    if (!is_named_like(entry->d_name, is_test, content) || stat(candidate, &info) != 0) continue;
    if (S_ISREG(info.st_mode)) is_unambiguous = take_candidate(path, candidate);
    if (S_ISDIR(info.st_mode) && inner) memcpy(inner, candidate, sizeof candidate);
  }
  closedir(listing);
  return is_unambiguous;
}

static bool find_file(const char *folder, bool is_test, const char *content,
                      char path[PATH_BYTES]) {
  char inner[PATH_BYTES] = "";
  path[0] = '\0';
  if (!search(folder, is_test, content, path, inner)) return false;
  if (!path[0] && inner[0] && !search(inner, is_test, content, path, NULL)) return false;
  return path[0] ||
         fail("%s/%s-%s-idx%d-ubyte is missing, with or without .gz", inner[0] ? inner : folder,
              is_test ? "t10k" : "train", content, strcmp(content, "images") == 0 ? 3 : 1);
}

typedef struct split_paths {
  char images[PATH_BYTES], labels[PATH_BYTES];
} split_paths;

static bool load_split(const char *folder, bool is_test, split_paths *paths, split *result) {
  if (!find_file(folder, is_test, "images", paths->images) ||
      !find_file(folder, is_test, "labels", paths->labels) ||
      !idx_read(paths->images, 3, &result->images) || !idx_read(paths->labels, 1, &result->labels))
    return false;
  return result->images.count == result->labels.count ||
         fail("%s has %zu labels, but %s has %zu images", paths->labels, result->labels.count,
              paths->images, result->images.count);
}

static int largest_label(const split *part) {
  int largest = 0;
  for (size_t i = 0; i < part->labels.count; i++)
    if (part->labels.bytes[i] > largest) largest = part->labels.bytes[i];
  return largest;
}

static void measure_pixels(dataset *self) {
  size_t count = self->train.images.count * self->train.images.item_bytes;
  uint64_t sum = 0;
  uint64_t squares = 0;
  for (size_t i = 0; i < count; i++) {
    uint64_t pixel = self->train.images.bytes[i];
    sum += pixel;
    squares += pixel * pixel;
  }
  double mean = (double)sum / (double)count;
  self->mean = (float)mean;
  self->deviation = (float)sqrt(fmax((double)squares / (double)count - mean * mean, 1));
}

static uint64_t checksum_split(const split *part, uint64_t so_far) {
  so_far = crc32_z(so_far, part->images.bytes, part->images.count * part->images.item_bytes);
  return crc32_z(so_far, part->labels.bytes, part->labels.count);
}

bool dataset_load(const char *folder, dataset *result) {
  *result = (dataset){0};
  split_paths train;
  split_paths test;
  if (!load_split(folder, false, &train, &result->train) ||
      !load_split(folder, true, &test, &result->test))
    return false;
  const uint32_t *train_shape = result->train.images.shape;
  const uint32_t *test_shape = result->test.images.shape;
  if (train_shape[1] != test_shape[1] || train_shape[2] != test_shape[2])
    return fail("%s has %ux%u images, but %s has %ux%u", test.images, test_shape[1], test_shape[2],
                train.images, train_shape[1], train_shape[2]);
  result->pixels = (int)result->train.images.item_bytes;
  result->classes = largest_label(&result->train) + 1;
  if (largest_label(&result->test) >= result->classes)
    return fail("%s has the label %d, but those in %s end at %d", test.labels,
                largest_label(&result->test), train.labels, result->classes - 1);
  measure_pixels(result);
  result->checksum = checksum_split(&result->test, checksum_split(&result->train, 0));
  return true;
}

void dataset_free(dataset *self) {
  free(self->train.images.bytes);
  free(self->train.labels.bytes);
  free(self->test.images.bytes);
  free(self->test.labels.bytes);
}

void dataset_fetch(const dataset *self, const split *from, const int64_t *indices, int count,
                   float *inputs, uint8_t *labels) {
  size_t pixels = (size_t)self->pixels;
  float mean = self->mean;
  float scale = 1 / self->deviation;
  for (size_t row = 0; row < (size_t)count; row++) {
    const uint8_t *image = from->images.bytes + indices[row] * pixels;
    for (size_t i = 0; i < pixels; i++) inputs[row * pixels + i] = ((float)image[i] - mean) * scale;
    labels[row] = from->labels.bytes[indices[row]];
  }
}
