/* Writes TensorBoard's event files. Each record has a length, two checksums and an Event in the
 * protobuf encoding. The few fields that scalars need are encoded here, which avoids a C++
 * dependency. */
#include "callbacks/metric_file.h"
#include "core/os/files.h"
#include "core/utf8.h"

#include <time.h>

/* A field's number and wire type. */
enum {
  EVENT_WALL_TIME = 1 << 3 | 1,
  EVENT_STEP = 2 << 3,
  EVENT_FILE_VERSION = 3 << 3 | 2,
  EVENT_SUMMARY = 5 << 3 | 2,
  EVENT_SESSION_LOG = 7 << 3 | 2,
  SESSION_STATUS = 1 << 3,
  SUMMARY_VALUE = 1 << 3 | 2,
  VALUE_TAG = 1 << 3 | 2,
  VALUE_NUMBER = 2 << 3 | 5
};
enum { STATUS_START = 1 };

typedef struct message {
  size_t bytes;
  uint8_t data[HALAY_MAX_NAME_BYTES + 128];
} message;

static void put_fixed(message *self, uint8_t field, const void *data, size_t bytes) {
  self->data[self->bytes++] = field;
  memcpy(self->data + self->bytes, data, bytes);
  self->bytes += bytes;
}

static void put_integer(message *self, uint8_t field, uint64_t value) {
  self->data[self->bytes++] = field;
  for (; value >= 0x80; value >>= 7) self->data[self->bytes++] = (uint8_t)(value | 0x80);
  self->data[self->bytes++] = (uint8_t)value;
}

static void put_bytes(message *self, uint8_t field, const void *data, size_t bytes) {
  put_integer(self, field, bytes);
  memcpy(self->data + self->bytes, data, bytes);
  self->bytes += bytes;
}

/* CRC-32C, rotated and offset as the format asks. */
static void write_checked(FILE *file, const void *data, size_t bytes) {
  uint32_t crc = UINT32_MAX;
  for (size_t i = 0; i < bytes; i++) {
    crc ^= ((const uint8_t *)data)[i];
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78U : 0);
  }
  crc = (~crc >> 15 | ~crc << 17) + 0xa282ead8U;
  fwrite(data, 1, bytes, file);
  fwrite(&crc, sizeof crc, 1, file);
}

static void write_event(FILE *file, int64_t step, uint8_t field, const void *data, size_t bytes) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  double seconds = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
  message event = {0};
  put_fixed(&event, EVENT_WALL_TIME, &seconds, sizeof seconds);
  put_integer(&event, EVENT_STEP, (uint64_t)step);
  put_bytes(&event, field, data, bytes);
  write_checked(file, &(uint64_t){event.bytes}, sizeof(uint64_t));
  write_checked(file, event.data, event.bytes);
}

static void write_version(FILE *file) {
  static const char file_version[] = "brain.Event:2";
  write_event(file, 0, EVENT_FILE_VERSION, file_version, strlen(file_version));
}

/* This event makes TensorBoard discard what a killed run logged after its last checkpoint. */
static void write_start(FILE *file, const halay_event *event) {
  const uint8_t session[] = {SESSION_STATUS, STATUS_START};
  write_event(file, event->steps_taken + 1, EVENT_SESSION_LOG, session, sizeof session);
}

static void write_scalar(FILE *file, const halay_event *event, const char *when, const char *name,
                         double value) {
  char tag[HALAY_MAX_NAME_BYTES + 16];
  snprintf(tag, sizeof tag, "%s/%s", when, name);
  /* TensorBoard would stop reading at a tag that is not UTF-8. */
  if (!is_utf8(tag))
    for (char *at = tag; *at; at++)
      if (*at & 0x80) *at = '?';
  message scalar = {0};
  message summary = {0};
  put_bytes(&scalar, VALUE_TAG, tag, strlen(tag));
  put_fixed(&scalar, VALUE_NUMBER, &(float){(float)value}, sizeof(float));
  put_bytes(&summary, SUMMARY_VALUE, scalar.data, scalar.bytes);
  write_event(file, event->steps_taken, EVENT_SUMMARY, summary.data, summary.bytes);
}

halay_status halay_callbacks_add_tensorboard(halay_callbacks *callbacks, const char *folder,
                                             int64_t every_steps) {
  static const metric_format events = {write_version, write_start, write_scalar};
  REQUIRE(callbacks);
  REQUIRE(folder);
  if (!folder[0]) return FAIL(HALAY_ERROR_ARGUMENT, "%s: the folder has no name", __func__);
  /* TensorBoard reads a folder's files in the order of their names. */
  struct timespec now;
  char name[80];
  char path[PATH_MAX];
  clock_gettime(CLOCK_REALTIME, &now);
  snprintf(name, sizeof name, "events.out.tfevents.%010lld.%09ld.halay", (long long)now.tv_sec,
           now.tv_nsec);
  TRY(path_join(folder, name, path));
  return metric_file_add(callbacks, &events, path, every_steps);
}
