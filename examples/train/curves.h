/* The learning curves, as a CSV table and an SVG chart. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* These metrics are logged for each epoch. */
typedef enum metric {
  TRAIN_LOSS,
  TRAIN_ACCURACY,
  TEST_LOSS,
  TEST_ACCURACY,
  LEARNING_RATE,
  COMPUTE_SECONDS,
  STEP_SECONDS,
  METRICS
} metric;

extern const char *const metric_names[METRICS];

typedef struct epoch_record {
  double values[METRICS];
} epoch_record;

/* Writes `path`.csv and `path`.svg. Returns false with the reason in halay_last_error(). */
bool curves_write(const char *path, const epoch_record *epochs, size_t count);
