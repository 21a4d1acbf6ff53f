#include "runtime/outfeed/queue.h"

#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/context.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_CAPACITY_BYTES (256 * MIB)

halay_status halay_outfeed_create(halay_context *context, size_t capacity_bytes,
                                  halay_outfeed **queue) {
  REQUIRE(queue);
  *queue = NULL;
  REQUIRE(context);
  TRY(list_reserve(&context->outfeeds));
  *queue = malloc(sizeof **queue);
  if (!*queue) return OUT_OF_MEMORY("an outfeed");
  **queue =
      (halay_outfeed){.context = context,
                      .capacity_bytes = capacity_bytes ? capacity_bytes : DEFAULT_CAPACITY_BYTES};
  return list_append(&context->outfeeds, *queue);
}

void outfeed_free(void *item) {
  halay_outfeed *self = item;
  list_clear(&self->queued, free);
  list_clear(&self->taken, free);
  free(self);
}

halay_status record_begin(halay_outfeed *queue, record_size size, queue_record **result) {
  size_t bytes = sizeof(queue_record) + size.entries * sizeof(record_entry) +
                 size.values * sizeof(float) + size.key_bytes;
  if (bytes > queue->capacity_bytes - queue->bytes)
    return FAIL(HALAY_ERROR_RESOURCE,
                "the outfeed holds %zu of its %zu bytes, and has no room for a record of %zu; "
                "dequeue, filter, or give it more capacity_bytes",
                queue->bytes, queue->capacity_bytes, bytes);
  TRY(list_make_room(&queue->queued, queue->pending_records + 1));
  queue_record *made = *result = malloc(bytes);
  if (!made) return OUT_OF_MEMORY("an outfeed's record");
  float *values = (float *)(made->entries + size.entries);
  *made = (queue_record){queue, bytes, 0, values, (char *)(values + size.values)};
  queue->bytes += bytes;
  queue->pending_records++;
  return HALAY_OK;
}

float *record_add(queue_record *self, const char *key, size_t length) {
  float *values = self->next_values;
  self->entries[self->count++] = (record_entry){self->next_key, values, length};
  self->next_key = stpcpy(self->next_key, key) + 1;
  self->next_values += length;
  return values;
}

void record_end(queue_record *self) {
  if (!self) return;
  halay_outfeed *queue = self->queue;
  queue->pending_records--;
  if (self->count > 0) {
    queue->has_enqueued = true;
    list_append(&queue->queued, self);
  } else {
    queue->bytes -= self->bytes;
    free(self);
  }
}

halay_status halay_outfeed_enqueue(halay_outfeed *queue, const char *key, const float *values,
                                   int64_t length) {
  REQUIRE(queue);
  REQUIRE(key);
  if (length < 0 || length > INT64_MAX / 8)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: '%.200s' has the length %" PRId64, __func__, key,
                length);
  if (length > 0) REQUIRE(values);
  queue_record *made = NULL;
  TRY(record_begin(queue, (record_size){1, (size_t)length, strlen(key) + 1}, &made));
  float *copy = record_add(made, key, (size_t)length);
  if (length > 0) memcpy(copy, values, (size_t)length * sizeof *copy);
  record_end(made);
  return HALAY_OK;
}

bool halay_outfeed_enqueued(const halay_outfeed *queue) {
  REQUIRE_OR(queue, false);
  return queue->has_enqueued;
}

halay_status halay_outfeed_dequeue(halay_outfeed *queue, size_t *record_count) {
  REQUIRE(queue);
  REQUIRE(record_count);
  list_clear(&queue->taken, free);
  queue->taken = queue->queued;
  queue->queued = (list){0};
  queue->bytes = 0;
  *record_count = queue->taken.count;
  return HALAY_OK;
}

size_t halay_outfeed_entry_count(const halay_outfeed *queue, size_t record) {
  REQUIRE_OR(queue, 0);
  return record < queue->taken.count ? ((const queue_record *)queue->taken.items[record])->count
                                     : 0;
}

halay_status halay_outfeed_read(const halay_outfeed *queue, size_t record, size_t index,
                                halay_outfeed_entry *entry) {
  REQUIRE(queue);
  REQUIRE(entry);
  TRY(sized_struct_check("halay_outfeed_entry", entry));
  if (index >= halay_outfeed_entry_count(queue, record))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "%s: the latest dequeue, of %zu record(s), has no entry %zu in record %zu",
                __func__, queue->taken.count, index, record);
  const record_entry *found = &((const queue_record *)queue->taken.items[record])->entries[index];
  halay_outfeed_entry filled = {0, found->key, found->values, (int64_t)found->length};
  sized_struct_write(entry, &filled, sizeof filled);
  return HALAY_OK;
}
