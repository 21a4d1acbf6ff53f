/* What the user asked for, with the defaults filled in. */
#ifndef HALAY_TRAIN_CONFIG_H
#define HALAY_TRAIN_CONFIG_H

#include <stdbool.h>
#include <stdint.h>

typedef struct train_config {
  const char *data, *optimizer, *strategy, *device, *precision, *curves, *checkpoint, *log_dir;
  int64_t batch, micro_batch, epochs, warmup_epochs, seed, stop_after, checkpoint_every;
  const char *allow_change; /* names, with commas between */
  int64_t
      requested_micro_batch; /* as given, or 0; config_choose_micro_batch leaves this as it is */
  double lr;
  bool reproducible;
} train_config;

/* Both return false with the reason in halay_last_error(). */
bool config_parse(int argc, char **argv, train_config *result);
/* Settles the size of a micro-batch. */
bool config_choose_micro_batch(train_config *self, int ranks, int64_t samples);

#endif
