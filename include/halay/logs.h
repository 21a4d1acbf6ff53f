/* Logs are up to 65,536 named metrics, such as a loss, that a loop and its callbacks share. */
#ifndef HALAY_LOGS_H
#define HALAY_LOGS_H

#include <halay/context.h>

typedef struct halay_logs halay_logs;

/* The caller owns the result. Destroying NULL does nothing. */
HALAY_API halay_status halay_logs_create(halay_logs **logs);
HALAY_API void halay_logs_destroy(halay_logs *logs);
HALAY_API void halay_logs_clear(halay_logs *logs);

HALAY_API halay_status halay_logs_set(halay_logs *logs, const char *name, double value);
/* Adds `value`, a mean over `weight` samples, to the metric's running mean. A weight of 0 only
 * creates the metric, whose mean is then NaN. A value from halay_logs_set has weight 1. */
HALAY_API halay_status halay_logs_add(halay_logs *logs, const char *name, double value,
                                      double weight);
HALAY_API halay_status halay_logs_get(const halay_logs *logs, const char *name, double *value);

/* Names are sorted bytewise, and are valid until the logs are cleared. A bad index gives NULL. */
HALAY_API size_t halay_logs_count(const halay_logs *logs);
HALAY_API const char *halay_logs_name(const halay_logs *logs, size_t index);

/* Collective. Replaces each value by its weighted mean over the ranks, which must all have the same
 * names. Calling it again changes no value. */
HALAY_API halay_status halay_logs_average(halay_context *context, halay_logs *logs);

#endif
