#include "runtime/outfeed/feeds.h"

#include "core/names.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/outfeed/queue.h"
#include "runtime/outfeed/readings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum feed_mode { BEFORE_APPLY, AFTER_COMPUTE, WITH_STATISTICS } feed_mode;

typedef struct feed {
  halay_outfeed *queue;
  feed_mode mode;
  bool keeps_all;
  list filters;
  int64_t every_steps;
  queue_record *pending;
} feed;

enum { KEY_BYTES = HALAY_MAX_NAME_BYTES + 16 };

static feed *feed_at(const halay_optimizer *optimizer, size_t index) {
  return optimizer->outfeeds.items[index];
}

static void free_feed(void *item) {
  list_clear(&((feed *)item)->filters, free);
  free(item);
}

void feeds_clear(halay_optimizer *optimizer) { list_clear(&optimizer->outfeeds, free_feed); }

static halay_status copy_filters(const halay_outfeed_options *options, list *copies) {
  if (options->filter_count > 0) REQUIRE_IN("halay_optimizer_add_outfeed", options->filters);
  TRY(list_make_room(copies, options->filter_count));
  for (size_t i = 0; i < options->filter_count; i++) {
    REQUIRE_IN("halay_optimizer_add_outfeed", options->filters[i]);
    char *copy = strdup(options->filters[i]);
    if (!copy) return OUT_OF_MEMORY("an outfeed");
    list_append(copies, copy);
  }
  return HALAY_OK;
}

static halay_status check_filters(const feed *self, const halay_optimizer *optimizer);

halay_status halay_optimizer_add_outfeed(halay_optimizer *optimizer, halay_outfeed *queue,
                                         const halay_outfeed_options *options) {
  static const char *const modes[] = {"before_apply", "after_compute", "statistics"};
  REQUIRE(optimizer);
  REQUIRE(queue);
  if (queue->context != optimizer->context)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the queue is another context's", __func__);
  TRY(batch_check_empty(&optimizer->batch, __func__));
  halay_outfeed_options given;
  size_t mode = BEFORE_APPLY;
  TRY(sized_struct_read("halay_outfeed_options", options, &given, sizeof given));
  if (given.mode) TRY(names_find("outfeed mode", given.mode, modes, LENGTH(modes), &mode));
  if (given.every_steps < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: every_steps is negative", __func__);
  feed *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("an outfeed");
  *made = (feed){.queue = queue,
                 .mode = (feed_mode)mode,
                 .keeps_all = !given.filters,
                 .every_steps = given.every_steps ? given.every_steps : 1};
  halay_status status = copy_filters(&given, &made->filters);
  if (status == HALAY_OK && is_all_committed(optimizer)) status = check_filters(made, optimizer);
  if (status == HALAY_OK) status = list_append(&optimizer->outfeeds, made);
  if (status != HALAY_OK) free_feed(made);
  return status;
}

halay_status halay_optimizer_remove_outfeeds(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(batch_check_empty(&optimizer->batch, __func__));
  feeds_clear(optimizer);
  return HALAY_OK;
}

/* ---- Which entries a record has. */

static int keys_per_tensor(const feed *self) {
  return self->mode == WITH_STATISTICS ? STATISTICS : 1;
}

/* Returns whether the feed's filters keep the key. */
static bool make_key(const feed *self, const halay_param *param, int which, char key[KEY_BYTES]) {
  static const char *const endings[STATISTICS] = {"_grad_norm", "_weight_norm", "_trust_ratio",
                                                  "_non_finite"};
  snprintf(key, KEY_BYTES, "%s%s", param->name,
           self->mode == WITH_STATISTICS ? endings[which] : "_grad");
  for (size_t i = 0; i < self->filters.count; i++)
    if (strstr(key, self->filters.items[i])) return true;
  return self->keeps_all;
}

static halay_status check_filters(const feed *self, const halay_optimizer *optimizer) {
  if (self->filters.count == 0 || optimizer->model.trained.count == 0) return HALAY_OK;
  char key[KEY_BYTES] = "";
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    for (int which = 0; which < keys_per_tensor(self); which++)
      if (make_key(self, trained_at(optimizer, i), which, key)) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT,
              "none of the outfeed's filters is part of any key, such as '%s'; they are plain text",
              key);
}

/* Only the step's header tells which tensors will have statistics, so all of them get room. */
static bool may_have_entry(const feed *self, const halay_param *param) {
  if (self->mode == WITH_STATISTICS) return true;
  return has_grad(param) || (self->mode == BEFORE_APPLY && param->batch.is_accumulated);
}

static bool is_due(const feed *self, const halay_optimizer *optimizer) {
  return optimizer->steps.taken % self->every_steps == 0;
}

/* Gradients are read now, and statistics after the step. */
static halay_status begin_record(feed *self, const halay_optimizer *optimizer) {
  char key[KEY_BYTES];
  record_size size = {0};
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    for (int which = 0; which < keys_per_tensor(self); which++) {
      const halay_param *param = trained_at(optimizer, i);
      if (!may_have_entry(self, param) || !make_key(self, param, which, key)) continue;
      size.entries++;
      size.values += self->mode == WITH_STATISTICS ? 1 : param->length;
      size.key_bytes += strlen(key) + 1;
    }
  if (size.entries == 0) return check_filters(self, optimizer);
  TRY(record_begin(self->queue, size, &self->pending));
  for (size_t i = optimizer->model.trained.count; self->mode != WITH_STATISTICS && i-- > 0;) {
    const halay_param *param = trained_at(optimizer, i);
    if (may_have_entry(self, param) && make_key(self, param, 0, key))
      TRY(read_gradient(param, self->mode == BEFORE_APPLY,
                        record_add(self->pending, key, param->length)));
  }
  return HALAY_OK;
}

static void add_statistics(const feed *self, const halay_optimizer *optimizer) {
  for (size_t i = optimizer->model.trained.count; i-- > 0;) {
    char key[KEY_BYTES];
    float values[STATISTICS];
    if (!optimizer->work.is_active[i]) continue;
    read_statistics(trained_at(optimizer, i), values);
    for (int which = 0; which < STATISTICS; which++)
      if (make_key(self, trained_at(optimizer, i), which, key))
        *record_add(self->pending, key, 1) = values[which];
  }
}

static void end_records(halay_optimizer *optimizer, bool are_kept) {
  for (size_t i = 0; i < optimizer->outfeeds.count; i++) {
    feed *one = feed_at(optimizer, i);
    if (one->pending && !are_kept) one->pending->count = 0;
    record_end(one->pending);
    one->pending = NULL;
  }
}

/* ---- Recording. */

halay_status feeds_record_micro_batch(halay_optimizer *optimizer) {
  halay_status status = HALAY_OK;
  for (size_t i = 0; i < optimizer->outfeeds.count && status == HALAY_OK; i++) {
    feed *one = feed_at(optimizer, i);
    if (one->mode == AFTER_COMPUTE && is_due(one, optimizer)) status = begin_record(one, optimizer);
  }
  end_records(optimizer, status == HALAY_OK);
  return status;
}

halay_status feeds_begin_step(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->outfeeds.count; i++) {
    feed *one = feed_at(optimizer, i);
    bool is_recorded = false;
    if (!is_due(one, optimizer)) continue;
    if (one->mode == AFTER_COMPUTE && optimizer->batch.micro_batches > 0)
      TRY(gradients_are_zero(optimizer, &is_recorded));
    if (!is_recorded) TRY(begin_record(one, optimizer));
  }
  return HALAY_OK;
}

halay_status feeds_end_step(halay_optimizer *optimizer, bool has_updated) {
  bool has_measured = has_updated && optimizer->batch.agreed.wants_statistics;
  if (has_measured) TRY(gather_statistics(optimizer));
  for (size_t i = 0; i < optimizer->outfeeds.count && has_measured; i++) {
    const feed *one = feed_at(optimizer, i);
    if (one->mode == WITH_STATISTICS && one->pending) add_statistics(one, optimizer);
  }
  end_records(optimizer, true);
  return HALAY_OK;
}

void feeds_abandon_step(halay_optimizer *optimizer) { end_records(optimizer, false); }

bool feeds_read_gradients(const halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->outfeeds.count; i++)
    if (feed_at(optimizer, i)->mode != WITH_STATISTICS && is_due(feed_at(optimizer, i), optimizer))
      return true;
  return false;
}

bool feeds_want_statistics(const halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->outfeeds.count; i++)
    if (feed_at(optimizer, i)->mode == WITH_STATISTICS && feed_at(optimizer, i)->pending)
      return true;
  return false;
}
