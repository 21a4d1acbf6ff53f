#ifndef HALAY_CALLBACKS_LOGS_H
#define HALAY_CALLBACKS_LOGS_H

#include <halay/logs.h>
#include <jansson.h>

typedef struct weighted_mean {
  double value, weight;
} weighted_mean;

halay_status logs_check_name(const char *name);
/* NULL if there is no such metric. */
const weighted_mean *logs_find(const halay_logs *logs, const char *name);
/* In the order of halay_logs_name. */
weighted_mean logs_mean(const halay_logs *logs, size_t index);

/* Running means are pooled. A value that was set is taken
 * only if there is none. */
halay_status logs_merge(halay_logs *logs, const halay_logs *more);
/* NULL if memory is short. Names that are not UTF-8 are left out. */
json_t *logs_save(const halay_logs *logs);
/* Merges what was saved, with its weights times `share`. */
halay_status logs_restore(halay_logs *logs, json_t *saved, double share);

#endif
