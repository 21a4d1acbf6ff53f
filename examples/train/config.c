#include "examples/train/config.h"

#include "cli/errors.h"
#include "cli/flags.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { BASE_BATCH = 512, BASE_EPOCHS = 10, MUON_BASE_EPOCHS = 4, MAX_EPOCHS = 100000 };
enum { LARGEST_DEFAULT_MICRO_BATCH = 1024, REPRODUCIBLE_MICRO_BATCHES = 8 };

static int64_t divide_up(int64_t value, int64_t unit) { return (value - 1) / unit + 1; }

/* A larger batch takes fewer and less noisy steps, so it gets a higher learning rate, a longer
 * warm-up and more epochs. */
static void fill_in_schedule(train_config *self) {
  double batch_ratio = (double)self->batch / BASE_BATCH;
  double base_lr = 0.02;
  bool is_muon = strcmp(self->optimizer, "muon") == 0;
  if (is_muon || strncmp(self->optimizer, "adam", 4) == 0) base_lr = 0.002;
  if (strcmp(self->optimizer, "sgd") == 0) base_lr = 0.05;
  if (self->lr == 0) self->lr = base_lr * pow(batch_ratio, batch_ratio < 1 ? 0.5 : 0.25);
  if (self->epochs == 0)
    self->epochs =
        lround((is_muon ? MUON_BASE_EPOCHS : BASE_EPOCHS) * pow(fmax(batch_ratio, 1), 0.25));
  if (self->warmup_epochs < 0)
    self->warmup_epochs = lround(fmin(sqrt(fmax(batch_ratio, 1)), floor((double)self->epochs / 2)));
}

bool config_parse(int argc, char **argv, train_config *result) {
  *result = (train_config){.data = "/usr/share/datasets/fashion-mnist",
                           .optimizer = "lamb",
                           .strategy = "auto",
                           .device = "auto",
                           .precision = "fp32",
                           .curves = "halay-curves",
                           .batch = BASE_BATCH,
                           .warmup_epochs = -1,
                           .stop_after = INT64_MAX};

  const flag flags[] = {
      {"data", "DIR", "IDX files, gzipped or not (Debian's Fashion-MNIST)", .text = &result->data},
      {"optimizer", "adam|adamw|lamb|muon|sgd", "(lamb)", .text = &result->optimizer},
      {"batch", "GLOBAL", "samples in a step, over all ranks (512)", .integer = &result->batch,
       .min = 1},
      {"micro-batch", "B", "the most samples in one backward pass (1024)",
       .integer = &result->micro_batch, .min = 1},
      {"epochs", "E", "(10 at batch 512, 20 at 8192; muon: 4 and 8)", .integer = &result->epochs,
       .min = 1},
      {"warmup-epochs", "E", "(1 at batch 512, 4 at 8192)", .integer = &result->warmup_epochs},
      {"lr", "X", "the peak rate (lamb: 0.02 at batch 512, 0.04 at 8192)", .number = &result->lr},
      {"seed", "S", "for the weights and the order of samples (0)", .integer = &result->seed},
      {"strategy", "auto|sharded|hybrid|replicated", "(auto)", .text = &result->strategy},
      {"reproducible", NULL, "the same weights on any number of ranks",
       .is_set = &result->reproducible},
      {"stop-after", "STEPS", "stop at this step of the full run; --checkpoint saves there",
       .integer = &result->stop_after, .min = 1},
      {"curves", "PATH", "write PATH.csv and PATH.svg (halay-curves)", .text = &result->curves},
      {"precision", "fp32|bf16|fp16", "of weights and gradients (fp32)",
       .text = &result->precision},
      {"device", "auto|cpu|cuda", "(auto: a GPU for each rank, if there are any)",
       .text = &result->device},
      {"checkpoint", "DIR", "save there, and resume if it has a checkpoint",
       .text = &result->checkpoint},
      {"checkpoint-every", "STEPS", "(each epoch, and every 10 minutes)",
       .integer = &result->checkpoint_every, .min = 1},
      {"snapshot-every", "STEPS", "keep the run in the hosts' memory, under halayrun --elastic",
       .integer = &result->snapshot_every, .min = 1},
      {"allow-change", "NAMES", "what a resume may change, such as data,micro-batch,reproducible",
       .text = &result->allow_change},
      {"log-dir", "DIR", "write metrics.csv and TensorBoard's events there",
       .text = &result->log_dir},
  };
  const command spec = {"Usage: [mpirun -np N] halay-train [FLAG]...\n"
                        "Trains a small image classifier across ranks. Defaults are in brackets.",
                        flags, sizeof flags / sizeof flags[0]};
  if (!flags_parse(&spec, argc, argv)) return false;
  if (result->checkpoint_every && !result->checkpoint)
    return fail("--checkpoint-every needs --checkpoint");
  if (result->allow_change && !result->checkpoint) return fail("--allow-change needs --checkpoint");
  result->requested_micro_batch = result->micro_batch;
  if (result->epochs > MAX_EPOCHS) return fail("--epochs may be at most %d", MAX_EPOCHS);
  if (fnmatch("*@(/|.csv|.svg)", result->curves, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
    return fail("--curves is '%s', but must be a file name without an ending, such as out/run1",
                result->curves);
  fill_in_schedule(result);
  if (result->warmup_epochs > result->epochs)
    return fail("--warmup-epochs %" PRId64 " is more than the %" PRId64 " epochs of the run",
                result->warmup_epochs, result->epochs);
  return true;
}

bool config_choose_micro_batch(train_config *self, int ranks, int64_t samples) {
  if (self->batch > samples)
    return fail("--batch %" PRId64 " is more than the %" PRId64 " training samples in %s",
                self->batch, samples, self->data);
  /* With --reproducible, the size of a micro-batch must not depend on the ranks. */
  int64_t samples_to_split = self->reproducible ? self->batch : divide_up(self->batch, ranks);
  int64_t micro_batches = divide_up(
      samples_to_split, self->micro_batch ? self->micro_batch : LARGEST_DEFAULT_MICRO_BATCH);
  if (self->reproducible && !self->micro_batch) micro_batches = REPRODUCIBLE_MICRO_BATCHES;
  self->micro_batch = divide_up(samples_to_split, micro_batches);
  return true;
}
