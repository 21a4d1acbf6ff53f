#pragma once

#include "core/containers/list.h"

#include <halay/logs.h>
#include <jansson.h>
#include <stdbool.h>

typedef struct weighted_mean {
  double value, weight;
} weighted_mean;

typedef struct log_entry {
  weighted_mean mean;
  bool is_running;
  char name[];
} log_entry;

/* A zeroed struct is empty, and halay_logs_clear frees all that it holds. */
struct halay_logs {
  list entries; /* sorted by name, so ranks may set their metrics in any order */
};

static inline log_entry *log_entry_at(const halay_logs *logs, size_t index) {
  return logs->entries.items[index];
}

halay_status logs_check_name(const char *name);
/* Returns NULL if there is no such metric. */
log_entry *logs_find(const halay_logs *logs, const char *name);

/* Pools running means. A value from halay_logs_set is copied only if `logs` lacks that name. */
halay_status logs_merge(halay_logs *logs, const halay_logs *more);
/* Returns NULL if memory runs out. Names that are not UTF-8 are left out. */
json_t *logs_save(const halay_logs *logs);
/* Merges what was saved, with its weights times `share`. */
halay_status logs_restore(halay_logs *logs, json_t *saved, double share);
