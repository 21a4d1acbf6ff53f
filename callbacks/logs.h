#pragma once

#include <halay/logs.h>
#include <jansson.h>

typedef struct weighted_mean {
  double value, weight;
} weighted_mean;

halay_status logs_check_name(const char *name);
/* Returns NULL if there is no such metric. */
const weighted_mean *logs_find(const halay_logs *logs, const char *name);
/* `index` counts as in halay_logs_name. */
weighted_mean logs_mean(const halay_logs *logs, size_t index);

/* Pools running means. A value from halay_logs_set is copied only if `logs` lacks that name. */
halay_status logs_merge(halay_logs *logs, const halay_logs *more);
/* Returns NULL if memory runs out. Names that are not UTF-8 are left out. */
json_t *logs_save(const halay_logs *logs);
/* Merges what was saved, with its weights times `share`. */
halay_status logs_restore(halay_logs *logs, json_t *saved, double share);
