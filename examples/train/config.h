/* What the user asked for, with the defaults filled in. */
#ifndef HALAY_TRAIN_CONFIG_H
#define HALAY_TRAIN_CONFIG_H

#include <stdbool.h>
#include <stdint.h>

typedef struct config {
  const char *data, *optimizer, *strategy, *device, *precision, *curves, *checkpoint, *log_dir;
  int64_t batch, micro_batch, epochs, warmup_epochs, seed, stop_after, checkpoint_every;
  const char *allow_change; /* names, with commas between */
  int64_t micro_batch_flag; /* as given, or 0; config_fit leaves this as it is */
  double lr;
  bool reproducible;
} config;

/* Both return false with the reason in halay_last_error(). */
bool config_parse(int argc, char **argv, config *result);
/* Settles the size of a micro-batch. */
bool config_fit(config *self, int ranks, int64_t samples);

#endif
