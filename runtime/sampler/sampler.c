#include <halay/sampler.h>

#include "core/sized_struct.h"
#include "runtime/sampler/usage.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int64_t max_samples = (int64_t)1 << 48;
static const int64_t max_batch_size = (int64_t)1 << 31;

struct halay_sampler {
  int64_t samples, batch_size;
  halay_sampler_options options;
  int64_t rank, ranks;
  int64_t epoch, position;
  tracked_state tracked;
  sampler_usage usage;
  int64_t *share;
};

/* ---- The order. A Feistel network permutes numbers of slightly more bits than a sample's index
 * needs, and is applied again until the result is a valid index. So the permutation takes no
 * memory, and a rank computes only its own share. A checkpoint holds just a position, so no release
 * may change this order. */

enum { ROUNDS = 8, MIN_HALF_BITS = 4 };

static uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31;
}

static void shuffle(const halay_sampler *self, int64_t *indices, int64_t count) {
  uint64_t keys[ROUNDS];
  for (uint64_t round = 0; round < ROUNDS; round++)
    keys[round] = scramble(scramble(scramble(~self->options.seed) + (uint64_t)self->epoch) + round);
  int half = MIN_HALF_BITS;
  while ((int64_t)1 << 2 * half < self->samples) half++;
  uint64_t mask = ((uint64_t)1 << half) - 1;
  for (int64_t i = 0; i < count; i++) {
    uint64_t x = (uint64_t)indices[i];
    do {
      for (int round = 0; round < ROUNDS; round++)
        x = (x & mask) << half | ((x >> half ^ scramble(keys[round] + (x & mask))) & mask);
    } while (x >= (uint64_t)self->samples);
    indices[i] = (int64_t)x;
  }
}

/* ---- The shares. */

static bool has_reproducible_optimizer(const halay_context *context) {
  for (size_t i = 0; context && i < context->optimizers.count; i++) {
    const halay_optimizer *optimizer = context->optimizers.items[i];
    /* Only a commit shows that every rank has this optimizer. */
    if (optimizer->layout.reproducible && optimizer->layout.sections.count > 0) return true;
  }
  return false;
}

static int64_t largest_share(const halay_sampler *self, int64_t size) {
  if (self->options.micro_batch_size == 0) return (size + self->ranks - 1) / self->ranks;
  int64_t each = self->options.micro_batch_size;
  int64_t share = each * (int64_t)micro_batches_per_rank((uint64_t)((size + each - 1) / each),
                                                         (int)self->ranks);
  return share < size ? share : size;
}

/* Returns where a rank's share starts in a batch of `size` samples. Without a micro-batch size, the
 * only known boundaries of subtrees (sum_tree.h) are those between a full batch's shares, so a
 * short batch for a `reproducible` optimizer is cut there too. */
static int64_t share_start(const halay_sampler *self, int64_t size, int64_t rank) {
  int64_t start = size * rank / self->ranks;
  if (self->options.micro_batch_size > 0)
    start = largest_share(self, size) * rank;
  else if (size < self->batch_size && has_reproducible_optimizer(self->usage.context))
    start = self->batch_size * rank / self->ranks;
  return start < size ? start : size;
}

/* If the first and the last share both have the average size, so do those in between. */
static bool has_equal_shares(const halay_sampler *self, int64_t size) {
  int64_t first_share = share_start(self, size, 1);
  int64_t last_share = size - share_start(self, size, self->ranks - 1);
  return first_share * self->ranks == size && last_share == first_share;
}

halay_status halay_sampler_next(halay_sampler *sampler, halay_batch *batch) {
  REQUIRE(sampler);
  REQUIRE(batch);
  TRY(sized_struct_check("halay_batch", batch));
  int64_t size = sampler->samples - sampler->position;
  if (size >= sampler->batch_size)
    size = sampler->batch_size;
  else if (sampler->options.drop_last)
    size = 0;
  halay_batch next = {.epoch = sampler->epoch,
                      .index = (sampler->position + sampler->batch_size - 1) / sampler->batch_size,
                      .global_count = size,
                      .first = share_start(sampler, size, sampler->rank),
                      .samples = sampler->share};
  next.count = share_start(sampler, size, sampler->rank + 1) - next.first;
  for (int64_t i = 0; i < next.count; i++) sampler->share[i] = sampler->position + next.first + i;
  if (!sampler->options.in_order) shuffle(sampler, sampler->share, next.count);
  sampler->position = size > 0 ? sampler->position + size : 0;
  sampler->epoch += size == 0;
  sampler_usage_note_batch(&sampler->usage, size, has_equal_shares(sampler, size));
  sized_struct_write(batch, &next, sizeof next);
  return HALAY_OK;
}

/* ---- Creating, destroying and seeking. */

static halay_status prepare(halay_sampler *self, const halay_sampler_options *options) {
  if (!self) return OUT_OF_MEMORY("a sampler");
  TRY(sized_struct_read("halay_sampler_options", options, &self->options, sizeof self->options));
  if (self->samples < 0 || self->samples > max_samples)
    return FAIL(HALAY_ERROR_ARGUMENT, "a sampler has %" PRId64 " samples, but may have 0 to 2^48",
                self->samples);
  if (self->batch_size < 1 || self->batch_size > max_batch_size)
    return FAIL(HALAY_ERROR_ARGUMENT, "the global batch size is %" PRId64 ", but must be 1 to 2^31",
                self->batch_size);
  if (self->options.micro_batch_size < 0 || self->options.micro_batch_size > max_batch_size)
    return FAIL(HALAY_ERROR_ARGUMENT, "the micro-batch size is %" PRId64 ", but must be 0 to 2^31",
                self->options.micro_batch_size);
  if (self->options.drop_last && self->samples > 0 && self->samples < self->batch_size)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "drop_last would leave out all %" PRId64
                " samples, since a global batch has %" PRId64,
                self->samples, self->batch_size);
  self->share = calloc((size_t)largest_share(self, self->batch_size), sizeof *self->share);
  return self->share ? HALAY_OK : OUT_OF_MEMORY("a sampler");
}

enum { ORDER_BYTES = 96 };

static const char *order_of(const halay_sampler *self, char text[ORDER_BYTES]) {
  if (self->options.in_order)
    snprintf(text, ORDER_BYTES, "%" PRId64 " samples in order", self->samples);
  else
    snprintf(text, ORDER_BYTES, "%" PRId64 " samples with seed %" PRIu64, self->samples,
             self->options.seed);
  return text;
}

static void describe_sampler(const void *argument, mismatch_details *out) {
  const halay_sampler *self = argument;
  char order[ORDER_BYTES];
  details_add(out, "%s", order_of(self, order));
  details_add(out, "global batches of %" PRId64 "%s", self->batch_size,
              self->options.drop_last ? " and drop_last" : "");
  details_add(out, "micro_batch_size %" PRId64, self->options.micro_batch_size);
}

static halay_status create(halay_context *context, halay_sampler initial,
                           const halay_sampler_options *options, halay_sampler **sampler) {
  halay_sampler *made = malloc(sizeof *made);
  if (made) *made = initial;
  halay_status status = prepare(made, options);
  if (status == HALAY_OK) status = list_reserve(&context->samplers);
  status = check_call(context->comm, &(call_check){.call = "halay_sampler_create",
                                                   .status = status,
                                                   .describe = describe_sampler,
                                                   .argument = made});
  if (status != HALAY_OK) {
    if (made) free(made->share);
    free(made);
    return status;
  }
  made->usage = (sampler_usage){.tracked = &made->tracked,
                                .in_order = made->options.in_order,
                                .deals_micro_batches = made->options.micro_batch_size > 0,
                                .batches_per_epoch = halay_sampler_steps_per_epoch(made)};
  sampler_usage_attach(&made->usage, context);
  *sampler = made;
  return HALAY_OK;
}

halay_status halay_sampler_create(halay_context *context, int64_t samples,
                                  int64_t global_batch_size, const halay_sampler_options *options,
                                  halay_sampler **sampler) {
  REQUIRE(sampler);
  *sampler = NULL;
  REQUIRE(context);
  halay_sampler initial = {samples, global_batch_size, .rank = context->topology->rank,
                           .ranks = context->topology->size};
  RETURN_AS_EXCLUSIVE_CALL(context, create(context, initial, options, sampler));
}

void halay_sampler_destroy(halay_sampler *sampler) {
  if (!sampler) return;
  checkpoints_untrack(&sampler->tracked);
  sampler_usage_destroy(&sampler->usage);
  free(sampler->share);
  free(sampler);
}

int64_t halay_sampler_steps_per_epoch(const halay_sampler *sampler) {
  REQUIRE_OR(sampler, -1);
  return (sampler->samples + (sampler->options.drop_last ? 0 : sampler->batch_size - 1)) /
         sampler->batch_size;
}

int64_t halay_sampler_epoch(const halay_sampler *sampler) {
  REQUIRE_OR(sampler, -1);
  return sampler->epoch;
}

int64_t halay_sampler_position(const halay_sampler *sampler) {
  REQUIRE_OR(sampler, -1);
  return sampler->position;
}

static halay_status check_position(const halay_sampler *self, int64_t epoch, int64_t position) {
  if (epoch >= 0 && epoch <= INT64_MAX / 2 && position >= 0 && position <= self->samples)
    return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT,
              "a sampler of %" PRId64 " samples has no position %" PRId64 " in epoch %" PRId64,
              self->samples, position, epoch);
}

halay_status halay_sampler_seek(halay_sampler *sampler, int64_t epoch, int64_t position) {
  REQUIRE(sampler);
  TRY(check_position(sampler, epoch, position));
  sampler_usage_note_seek(&sampler->usage);
  sampler->epoch = epoch;
  sampler->position = position;
  return HALAY_OK;
}

/* ---- Tracked state. The batch size is not saved, so a resumed job may change it. */

static json_t *save(const void *argument) {
  const halay_sampler *self = argument;
  return json_pack("{sI sb sI sI sI}", "samples", (json_int_t)self->samples, "in_order",
                   self->options.in_order, "seed", (json_int_t)self->options.seed, "epoch",
                   (json_int_t)self->epoch, "position", (json_int_t)self->position);
}

static halay_status restore(void *argument, json_t *saved, bool applies) {
  json_int_t samples = 0;
  int in_order = 0;
  json_int_t seed = 0;
  json_int_t epoch = 0;
  json_int_t position = 0;
  TRY(json_take(saved, "{sI sb sI sI sI}", "samples", &samples, "in_order", &in_order, "seed",
                &seed, "epoch", &epoch, "position", &position));
  halay_sampler earlier = {samples, .options = {.in_order = in_order, .seed = (uint64_t)seed}};
  char orders[2][ORDER_BYTES];
  if (strcmp(order_of(&earlier, orders[0]), order_of(argument, orders[1])) != 0)
    return FAIL(HALAY_ERROR_FILE, "it was saved with %s, but this run has %s", orders[0],
                orders[1]);
  return applies ? halay_sampler_seek(argument, epoch, position)
                 : check_position(argument, epoch, position);
}

halay_status halay_checkpoints_track_sampler(halay_checkpoints *checkpoints, const char *name,
                                             halay_sampler *sampler) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  REQUIRE(sampler);
  return checkpoints_track(checkpoints->optimizer, "sampler ", name,
                           (tracked_state){.self = sampler, .save = save, .restore = restore},
                           &sampler->tracked);
}
