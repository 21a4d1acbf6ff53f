#include "callbacks/logs.h"

#include "collectives/comm/call_check.h"
#include "core/json.h"
#include "core/utf8.h"
#include "runtime/context.h"

#include <halay/param.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Inserting a name shifts all later entries, which is quick only up to about this many. */
enum { MAX_METRICS = 1 << 16 };

/* Returns the index of the entry, or where the entry would be inserted. */
static size_t index_of(const halay_logs *logs, const char *name) {
  size_t start = 0;
  for (size_t end = logs->entries.count; start < end;) {
    size_t middle = (start + end) / 2;
    if (strcmp(log_entry_at(logs, middle)->name, name) < 0)
      start = middle + 1;
    else
      end = middle;
  }
  return start;
}

log_entry *logs_find(const halay_logs *logs, const char *name) {
  size_t index = index_of(logs, name);
  log_entry *next = index < logs->entries.count ? log_entry_at(logs, index) : NULL;
  return next && strcmp(next->name, name) == 0 ? next : NULL;
}

halay_status halay_logs_create(halay_logs **logs) {
  REQUIRE(logs);
  *logs = calloc(1, sizeof **logs);
  return *logs ? HALAY_OK : OUT_OF_MEMORY("logs");
}

void halay_logs_clear(halay_logs *logs) {
  if (logs) list_clear(&logs->entries, free);
}

void halay_logs_destroy(halay_logs *logs) {
  halay_logs_clear(logs);
  free(logs);
}

halay_status logs_check_name(const char *name) {
  size_t bytes = strlen(name);
  if (bytes == 0 || bytes > HALAY_MAX_NAME_BYTES)
    return FAIL(HALAY_ERROR_ARGUMENT, "a metric's name has %zu bytes, but must have 1 to %d", bytes,
                HALAY_MAX_NAME_BYTES);
  return HALAY_OK;
}

/* A new entry has weight 0. */
static halay_status find_or_add(halay_logs *logs, const char *name, log_entry **result) {
  TRY(logs_check_name(name));
  *result = logs_find(logs, name);
  if (*result) return HALAY_OK;
  if (logs->entries.count == MAX_METRICS)
    return FAIL(HALAY_ERROR_ARGUMENT, "metric '%s' is one too many: logs hold at most %d", name,
                MAX_METRICS);
  TRY(list_reserve(&logs->entries));
  log_entry *made = *result = malloc(sizeof *made + strlen(name) + 1);
  if (!made) return OUT_OF_MEMORY("logs");
  made->mean = (weighted_mean){NAN, 0};
  made->is_running = true;
  memcpy(made->name, name, strlen(name) + 1);
  return list_insert(&logs->entries, index_of(logs, name), made);
}

halay_status halay_logs_set(halay_logs *logs, const char *name, double value) {
  REQUIRE(logs);
  REQUIRE(name);
  log_entry *found = NULL;
  TRY(find_or_add(logs, name, &found));
  found->mean = (weighted_mean){value, 1};
  found->is_running = false;
  return HALAY_OK;
}

/* A value with no weight is skipped, even if it is NaN. Equal values give exactly that value, so
 * averaging twice changes no bit. */
static weighted_mean pool(const weighted_mean *means, size_t states, size_t stride) {
  weighted_mean total = {0, 0};
  double common = NAN;
  for (size_t i = 0; i < states; i++) {
    weighted_mean one = means[i * stride];
    if (one.weight == 0) continue;
    common = total.weight == 0 || one.value == common ? one.value : NAN;
    total = (weighted_mean){total.value + one.value * one.weight, total.weight + one.weight};
  }
  bool needs_division = total.weight > 0 && isnan(common);
  return (weighted_mean){needs_division ? total.value / total.weight : common, total.weight};
}

halay_status halay_logs_add(halay_logs *logs, const char *name, double value, double weight) {
  REQUIRE(logs);
  REQUIRE(name);
  if (!(weight >= 0 && isfinite(weight)))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "the weight of metric '%.200s' is %g, but must be finite and not negative", name,
                weight);
  log_entry *found = NULL;
  TRY(find_or_add(logs, name, &found));
  found->mean = pool((weighted_mean[]){found->mean, {value, weight}}, 2, 1);
  return HALAY_OK;
}

static halay_status merge_one(halay_logs *logs, const char *name, weighted_mean mean,
                              bool is_running) {
  if (is_running) return halay_logs_add(logs, name, mean.value, mean.weight);
  return logs_find(logs, name) ? HALAY_OK : halay_logs_set(logs, name, mean.value);
}

halay_status logs_merge(halay_logs *logs, const halay_logs *more) {
  for (size_t i = 0; i < more->entries.count; i++) {
    const log_entry *one = log_entry_at(more, i);
    TRY(merge_one(logs, one->name, one->mean, one->is_running));
  }
  return HALAY_OK;
}

/* The value is saved as a string, since JSON has no NaN. */
json_t *logs_save(const halay_logs *logs) {
  json_t *saved = json_object();
  for (size_t i = 0; i < logs->entries.count; i++) {
    const log_entry *one = log_entry_at(logs, i);
    if (!is_utf8(one->name)) continue;
    char value[NUMBER_BYTES];
    json_t *kept = json_pack("{ss sf sb}", "value", format_number(one->mean.value, value), "weight",
                             one->mean.weight, "running", one->is_running);
    saved = json_with_field(saved, one->name, kept);
  }
  return saved;
}

halay_status logs_restore(halay_logs *logs, json_t *saved, double share) {
  FOR_EACH_KEY(name, saved) {
    const char *value = "";
    double weight = 0;
    int is_running = 0;
    TRY(json_take(json_object_get(saved, name), "{ss sF sb}", "value", &value, "weight", &weight,
                  "running", &is_running));
    TRY(merge_one(logs, name, (weighted_mean){parse_number(value), weight * share}, is_running));
  }
  return HALAY_OK;
}

halay_status halay_logs_get(const halay_logs *logs, const char *name, double *value) {
  REQUIRE(logs);
  REQUIRE(name);
  REQUIRE(value);
  const log_entry *found = logs_find(logs, name);
  if (!found) return FAIL(HALAY_ERROR_ARGUMENT, "the logs have no metric '%s'", name);
  *value = found->mean.value;
  return HALAY_OK;
}

size_t halay_logs_count(const halay_logs *logs) {
  REQUIRE_OR(logs, 0);
  return logs->entries.count;
}

const char *halay_logs_name(const halay_logs *logs, size_t index) {
  REQUIRE_OR(logs, NULL);
  if (index < logs->entries.count) return log_entry_at(logs, index)->name;
  halay_fail(HALAY_ERROR_ARGUMENT, "there is no metric %zu; the logs have %zu", index,
             logs->entries.count);
  return NULL;
}

static void describe_names(const void *argument, mismatch_details *out) {
  const halay_logs *logs = argument;
  for (size_t i = 0; i < logs->entries.count; i++)
    details_add(out, "metric '%s'", log_entry_at(logs, i)->name);
}

/* Every rank adds all the values in rank order, so all get the same bits. */
static halay_status average(halay_context *context, halay_logs *logs, weighted_mean *table) {
  size_t count = logs->entries.count;
  size_t ranks = (size_t)context->topology->size;
  for (size_t i = 0; i < count; i++)
    table[(size_t)context->topology->rank * count + i] = log_entry_at(logs, i)->mean;
  TRY(comm_allgather(context->comm, table, count * sizeof *table));
  for (size_t i = 0; i < count; i++) {
    log_entry_at(logs, i)->mean = pool(table + i, ranks, count);
    /* Every rank now holds the whole weight, and a later mean over the ranks must count it once. */
    log_entry_at(logs, i)->mean.weight /= (double)ranks;
  }
  return HALAY_OK;
}

static halay_status make_table(const halay_context *context, const halay_logs *logs,
                               weighted_mean **table) {
  REQUIRE_IN("halay_logs_average", logs);
  *table = calloc(logs->entries.count * (size_t)context->topology->size + 1, sizeof **table);
  return *table ? HALAY_OK : OUT_OF_MEMORY("averaging metrics");
}

static halay_status check_call_and_average(halay_context *context, halay_logs *logs) {
  weighted_mean *table = NULL;
  halay_status status = make_table(context, logs, &table);
  status = check_call(context->comm, &(call_check){.call = "halay_logs_average",
                                                   .status = status,
                                                   .describe = describe_names,
                                                   .argument = logs,
                                                   .advice = "all ranks must log the same names"});
  if (status == HALAY_OK && table) status = average(context, logs, table);
  comm_free_buffer(context->comm, table);
  return status;
}

halay_status halay_logs_average(halay_context *context, halay_logs *logs) {
  REQUIRE(context);
  RETURN_AS_EXCLUSIVE_CALL(context, check_call_and_average(context, logs));
}
