/* The flags of halay-train, with their defaults filled in. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct train_config {
  const char *data, *optimizer, *strategy, *device, *precision, *curves, *checkpoint, *log_dir;
  int64_t batch, micro_batch, epochs, warmup_epochs, seed, stop_after, checkpoint_every;
  int64_t snapshot_every;
  const char *allow_change;      /* names, with commas between */
  int64_t requested_micro_batch; /* the value of --micro-batch, or 0 */
  double lr;
  bool reproducible;
} train_config;

/* Both functions return false on failure, with the reason in halay_last_error(). */
bool config_parse(int argc, char **argv, train_config *result);
/* Sets `micro_batch`, once the number of ranks and of training samples is known. */
bool config_choose_micro_batch(train_config *self, int ranks, int64_t samples);
