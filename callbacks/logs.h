#ifndef HALAY_CALLBACKS_LOGS_H
#define HALAY_CALLBACKS_LOGS_H

#include <halay/logs.h>

typedef struct weighted {
  double value, weight;
} weighted;

halay_status logs_check_name(const char *name);
/* NULL if there is no such metric. */
const weighted *logs_find(const halay_logs *logs, const char *name);
/* In the order of halay_logs_name. */
double logs_value(const halay_logs *logs, size_t index);

#endif
