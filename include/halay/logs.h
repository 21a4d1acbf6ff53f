/* Logs are named numbers, such as a loss, that a training loop and its callbacks share.
 * They hold up to 65,536. */
#ifndef HALAY_LOGS_H
#define HALAY_LOGS_H

#include <halay/context.h>

typedef struct halay_logs halay_logs;

/* The caller owns the result. Destroying NULL does nothing. */
HALAY_API halay_status halay_logs_create(halay_logs **logs);
HALAY_API void halay_logs_destroy(halay_logs *logs);
HALAY_API void halay_logs_clear(halay_logs *logs);

HALAY_API halay_status halay_logs_set(halay_logs *logs, const char *name, double value);
/* Takes `value`, a mean over `weight` samples, into the metric's running mean. With weight 0 only
 * the name is added, and the mean so far is NaN. A value that was set has weight 1. */
HALAY_API halay_status halay_logs_add(halay_logs *logs, const char *name, double value,
                                      double weight);
HALAY_API halay_status halay_logs_get(const halay_logs *logs, const char *name, double *value);

/* The names, in byte order. A name is valid until the logs are cleared; NULL past the last. */
HALAY_API size_t halay_logs_count(const halay_logs *logs);
HALAY_API const char *halay_logs_name(const halay_logs *logs, size_t index);

/* Collective. Replaces each value by its weighted mean over the ranks, which must hold the same
 * names. A second call changes no value. */
HALAY_API halay_status halay_logs_average(halay_context *context, halay_logs *logs);

#endif
