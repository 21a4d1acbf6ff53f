#include "callbacks/log_writer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert((int)HALAY_EVAL_END < LOG_QUEUE_HOOKS, "the queue counts the calls of each hook");

/* One metric of one rank, followed in the buffer by its name. Each call of a hook begins with a
 * record that has no name. The nth call since the latest step is taken to be the same call on every
 * rank. */
typedef struct record {
  size_t hook, call, name_bytes;
  weighted_mean mean;
} record;

typedef struct row {
  log_writer *writer;
  size_t call;
  halay_event event;
  halay_logs logs; /* the event's logs, in which the records are pooled */
} row;

static void release_writer(void *item) {
  log_writer *writer = item;
  if (--writer->references == 0) writer->destroy(writer);
}

static void free_row(void *item) {
  row *one = item;
  release_writer(one->writer);
  halay_logs_clear(&one->logs);
  free(one);
}

/* A log that cannot be written should not end training, so the error is returned when training
 * ends. */
static void record_failure(log_queue *queue, const row *one, halay_status status) {
  if (status == HALAY_OK) return;
  if (!queue->failure[0]) snprintf(queue->failure, sizeof queue->failure, "%s", halay_last_error());
  if (!one->writer->has_warned)
    LOG_ONCE(one->event.context, HALAY_LOG_WARNING,
             "%s; training goes on, and will end with this error", halay_last_error());
  one->writer->has_warned = true;
}

static void count_calls(const char *at, const char *end, size_t calls[LOG_QUEUE_HOOKS]) {
  for (record one; at < end; at += sizeof one + one.name_bytes) {
    memcpy(&one, at, sizeof one);
    calls[one.hook] = one.call + 1;
  }
}

/* A rank's records and the rows are both in the order of the calls, so one pass matches them. Where
 * rank 0 has made more calls than another rank, as with a second list of callbacks, that rank's
 * last call is used for the extra rows. */
static void pool_records(log_queue *queue, const char *at, const char *end, const size_t *calls) {
  size_t first_row[LOG_QUEUE_HOOKS] = {0};
  for (record one; at < end; at += sizeof one + one.name_bytes) {
    memcpy(&one, at, sizeof one);
    for (size_t i = first_row[one.hook]; one.name_bytes > 0 && i < queue->rows.count; i++) {
      const row *target = queue->rows.items[i];
      if (target->event.hook != one.hook || target->call < one.call) {
        first_row[one.hook] += i == first_row[one.hook];
        continue;
      }
      if (target->call > one.call && one.call + 1 < calls[one.hook]) break;
      record_failure(
          queue, target,
          halay_logs_add(target->event.logs, at + sizeof one, one.mean.value, one.mean.weight));
    }
  }
}

static void write_rows(log_queue *queue, const char *records, const size_t *cuts, int ranks) {
  int mismatched_rank = 0; /* a rank with some evaluations, but not as many as rank 0 */
  for (int rank = 0; rank < ranks; rank++) {
    size_t calls[LOG_QUEUE_HOOKS] = {0};
    count_calls(records + cuts[rank], records + cuts[rank + 1], calls);
    pool_records(queue, records + cuts[rank], records + cuts[rank + 1], calls);
    if (calls[HALAY_EVAL_END] > 0 && calls[HALAY_EVAL_END] != queue->hook_calls[HALAY_EVAL_END])
      mismatched_rank = rank;
  }
  for (size_t i = 0; i < queue->rows.count; i++) {
    const row *one = queue->rows.items[i];
    record_failure(
        queue, one,
        mismatched_rank > 0 && one->event.hook == HALAY_EVAL_END
            ? FAIL(HALAY_ERROR_MISMATCH,
                   "rank 0 and rank %d made different numbers of evaluations between two "
                   "steps, so their metrics cannot be matched",
                   mismatched_rank)
            : one->writer->write(one->writer, &one->event));
  }
}

static halay_status request_row(void *user, const halay_event *event) {
  log_writer *writer = user;
  log_queue *queue = &event->optimizer->log_queue;
  if (!writer->wants(writer, event)) return HALAY_OK;
  TRY(list_reserve(&queue->rows));
  row *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("logs");
  *made = (row){writer, queue->hook_calls[event->hook], .event = *event};
  made->event.logs = &made->logs;
  writer->references++;
  return list_append(&queue->rows, made);
}

/* This runs inside a step, before the step is counted. */
static void request_batch_rows(void *argument) {
  const halay_callbacks *callbacks = argument;
  halay_event event = callbacks->last_event;
  log_queue *queue = &event.optimizer->log_queue;
  event.hook = HALAY_BATCH_END;
  event.steps_taken = event.optimizer->steps.taken + 1;
  event.batch =
      callbacks->next_batch + event.optimizer->steps.taken - callbacks->last_event.steps_taken;
  for (size_t i = 0; i < callbacks->entries.count; i++) {
    const callback_entry *entry = callbacks->entries.items[i];
    if (entry->callback == request_row)
      record_failure(queue, &(row){entry->user, .event = event}, request_row(entry->user, &event));
  }
}

halay_status log_writer_add(halay_callbacks *callbacks, log_writer *writer) {
  log_queue *queue = &callbacks->last_event.optimizer->log_queue;
  queue->write_rows = write_rows;
  queue->free_row = free_row;
  queue->request_batch_rows = request_batch_rows;
  writer->references = 1;
  halay_status status = halay_callbacks_add(callbacks, request_row, writer, release_writer);
  callbacks->has_log_writer |= status == HALAY_OK;
  if (status != HALAY_OK) writer->destroy(writer);
  return status;
}

void log_writers_set_in_epoch(halay_callbacks *callbacks, bool is_in_epoch) {
  log_queue *queue = &callbacks->last_event.optimizer->log_queue;
  queue->open_epochs += is_in_epoch - callbacks->is_in_epoch;
  callbacks->is_in_epoch = is_in_epoch;
  if (callbacks->has_log_writer) queue->writing_callbacks = is_in_epoch ? callbacks : NULL;
}

static halay_status add_records(log_queue *queue, const halay_event *event) {
  size_t call = queue->hook_calls[event->hook]++;
  TRY(buffer_append(&queue->records, &(record){event->hook, .call = call}, sizeof(record)));
  for (size_t i = 0; i < halay_logs_count(event->logs); i++) {
    const log_entry *entry = log_entry_at(event->logs, i);
    record one = {event->hook, call, strlen(entry->name) + 1, entry->mean};
    TRY(buffer_reserve(&queue->records, queue->records.bytes + sizeof one + one.name_bytes));
    buffer_append(&queue->records, &one, sizeof one);
    buffer_append(&queue->records, entry->name, one.name_bytes);
  }
  return HALAY_OK;
}

static halay_status gather_as_exclusive_call(halay_optimizer *optimizer, const char *call,
                                             halay_status (*gather)(log_queue *, communicator *)) {
  halay_context *context = optimizer->context;
  TRY(engine_begin_exclusive_call(context->engine, call));
  return engine_end_exclusive_call(context->engine, gather(&optimizer->log_queue, context->comm));
}

halay_status log_writers_queue_logs(void *user, const halay_event *event) {
  const halay_callbacks *callbacks = user;
  log_queue *queue = &event->optimizer->log_queue;
  bool ends_epoch = event->hook == HALAY_EPOCH_END;
  bool ends_pass = ends_epoch || event->hook == HALAY_EVAL_END;
  if (ends_pass || event->hook == HALAY_BATCH_END) TRY(add_records(queue, event));
  if (event->context->topology->size == 1) {
    log_queue_write_alone(queue);
    return HALAY_OK;
  }
  bool are_all_here =
      (ends_pass && callbacks->has_metric_average) || (ends_epoch && queue->gathers_at_epoch_end);
  if (are_all_here)
    TRY(gather_as_exclusive_call(event->optimizer, callbacks->running_hook, log_queue_gather));
  queue->gathers_at_epoch_end &= !ends_epoch;
  return HALAY_OK;
}

halay_status log_writers_finish(halay_optimizer *optimizer) {
  log_queue *queue = &optimizer->log_queue;
  bool are_all_here = queue->gathers_at_train_end;
  queue->gathers_at_epoch_end = queue->gathers_at_train_end = false;
  return are_all_here ? gather_as_exclusive_call(optimizer, "halay_on_train_end", log_queue_finish)
                      : log_queue_take_failure(queue);
}
