#include "runtime/step/cpu/pipeline.h"

#include "core/device/dtype.h"
#include "kernels/ops.h"
#include "runtime/step/gradients.h"
#include "runtime/step/launch.h"

#include <string.h>

/* Slices change state in order, so three counts tell the state of each. */
typedef struct pipeline {
  halay_optimizer *optimizer;
  pass pass;
  size_t next_bucket;
  route route; /* of the bucket that is being sliced */
  bool has_more_slices;
  size_t opened, closed, done;
  slice slots[TRANSFER_SLOTS];
} pipeline;

static const comm_topology *layout_of(const pipeline *self) {
  return self->optimizer->context->topology;
}

static kernel_args args_for(const pipeline *self, const slice *one, kernel_op op, int owner) {
  kernel_args args =
      block_args(self->optimizer, op, one->first_blocks[owner], one->end_blocks[owner]);
  args.origin = args.tables->blocks[args.first_block].flat;
  /* The ranks do not know yet which tensors are frozen. */
  args.includes_frozen = args.runs_alone = self->pass.is_early;
  return args;
}

/* This rank's own shard is read where it lies, unless it must be treated as the others' are.
 */
static bool packs_own_shard(const pipeline *self, const route *way) {
  return way->gather.is_staged &&
         (way->section->transport->combines || way->gather.type != way->section->dtype ||
          gradients_contribution(self->optimizer, way->section));
}

static halay_status pack(const pipeline *self, const slice *one) {
  const float *contribution = gradients_contribution(self->optimizer, one->route.section);
  for (int owner = 0; owner < layout_of(self)->size; owner++) {
    if (one->first_blocks[owner] == one->end_blocks[owner]) continue;
    if (owner == layout_of(self)->rank && !packs_own_shard(self, &one->route)) continue;
    kernel_args args = args_for(self, one, KERNEL_PACK, owner);
    args.sources = (const void *const[]){contribution ? contribution + args.origin : NULL};
    args.source_type = HALAY_F32;
    args.destinations = (void *const[]){shard_in(&one->transfer.gather, owner)};
    args.destination_count = 1;
    args.destination_type = one->route.gather.type;
    TRY(launch(self->optimizer, &args));
  }
  return HALAY_OK;
}

static halay_status unpack(const pipeline *self, const slice *one) {
  kernel_op op = self->pass.publishes == PUBLISH_WEIGHTS ? KERNEL_UNPACK_WEIGHTS : KERNEL_SUM;
  for (int owner = 0; owner < layout_of(self)->size; owner++) {
    if (one->first_blocks[owner] == one->end_blocks[owner] || owner == layout_of(self)->rank)
      continue;
    kernel_args args = args_for(self, one, op, owner);
    args.sources = (const void *const[]){shard_in(&one->transfer.publish, owner)};
    args.source_type = one->route.publish.type;
    TRY(launch(self->optimizer, &args));
  }
  return HALAY_OK;
}

static halay_status combine(const transfer *bucket, int owner, const void *const *copies, int count,
                            void *partial) {
  const pipeline *self = bucket->user;
  const slice *one = &self->slots[bucket->slot];
  kernel_args args = args_for(self, one, KERNEL_PACK, owner);
  args.sources = copies;
  args.source_count = count;
  args.source_type = one->route.gather.type;
  args.destinations = &partial;
  args.destination_count = 1;
  args.destination_type = one->route.source_type;
  return launch(self->optimizer, &args);
}

/* Every rank passes over the same buckets: those whose tensors are all frozen. */
static bool find_next_slice(pipeline *self) {
  workspace *work = &self->optimizer->work;
  while (!self->has_more_slices && self->next_bucket < work->plan.bucket_count) {
    size_t bucket = self->next_bucket++;
    bucket_progress *progress = &work->progress[bucket];
    if (self->pass.is_early ? !progress->is_due
                            : !is_bucket_active(work, &work->plan.buckets[bucket]))
      continue;
    if (self->pass.op == KERNEL_SUM && progress->is_summed) continue;
    self->route = route_choose(self->optimizer, self->pass, bucket);
    self->has_more_slices = true;
    memcpy(work->rank_tables, self->route.bucket->block_cuts, (size_t)work->ranks * sizeof(size_t));
    progress->is_summed |= keeps_sum(self->pass.op) && !self->route.forgets_sum;
  }
  return self->has_more_slices;
}

static halay_status open_slice(pipeline *self) {
  int slot = (int)(self->opened++ % TRANSFER_SLOTS);
  slice *one = &self->slots[slot];
  self->has_more_slices =
      route_slice(self->optimizer, &self->route, slot, self->optimizer->work.rank_tables, one);
  one->transfer.combine = combine;
  one->transfer.user = self;
  one->transfer.width = dtype_bytes(one->route.gather.type);
  one->transfer.partial_width = dtype_bytes(one->route.source_type);
  if (one->route.gather.is_staged) TRY(pack(self, one));
  /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it misses that route_slice fills `one`. */
  return one->route.section->transport->open(one->route.section->transport, &one->transfer);
}

static halay_status compute_and_close(pipeline *self, slice *one) {
  const route *way = &one->route;
  host_transport *transport = way->section->transport;
  shard_pointers *pointers = &self->optimizer->work.pointers;
  pointers->source_count = pointers->destination_count = 0;
  transport->locate(transport, &one->transfer, pointers);

  int me = layout_of(self)->rank;
  if (packs_own_shard(self, way) && !transport->combines)
    pointers->sources[me] = shard_in(&one->transfer.gather, me);
  kernel_args args = args_for(self, one, self->pass.op, me);
  args.sources = pointers->sources;
  args.source_count = pointers->source_count;
  args.source_type = way->source_type;
  args.destinations = pointers->destinations;
  args.destination_count = pointers->destination_count;
  args.destination_type = way->publish.type;
  args.may_finish = way->may_finish;
  args.forgets_sum = way->forgets_sum;
  args.measures = !self->pass.is_early && op_measures(self->optimizer, args.op);
  args.streaming = self->pass.publishes != PUBLISH_SUMS && !way->section->is_adopted;
  TRY(launch(self->optimizer, &args));
  self->closed++;
  return transport->close(transport, &one->transfer);
}

static halay_status test(slice *one, int *pending) {
  host_transport *transport = one->route.section->transport;
  return transport->test(transport, &one->transfer, pending);
}

/* Makes one change of state, if any can be made without waiting. Otherwise `pending` becomes the
 * rank that is awaited, or stays -1 because the pass is over. */
static halay_status advance(pipeline *self, bool *moved, int *pending) {
  *moved = true;
  if (self->opened - self->done < TRANSFER_SLOTS && find_next_slice(self)) return open_slice(self);
  if (self->done < self->closed) {
    slice *one = &self->slots[self->done % TRANSFER_SLOTS];
    TRY(test(one, pending));
    self->done += *pending < 0;
    if (*pending < 0) return one->route.publish.is_staged ? unpack(self, one) : HALAY_OK;
  }
  if (self->closed < self->opened) {
    slice *one = &self->slots[self->closed % TRANSFER_SLOTS];
    TRY(test(one, pending));
    if (*pending < 0) return compute_and_close(self, one);
  }
  *moved = false;
  return HALAY_OK;
}

halay_status pipeline_run(halay_optimizer *optimizer, pass what) {
  pipeline self = {.optimizer = optimizer, .pass = what};
  for (wait_clock clock = {0};;) {
    bool moved = false;
    int pending = -1;
    TRY(advance(&self, &moved, &pending));
    if (moved)
      clock = (wait_clock){0};
    else if (pending >= 0)
      TRY(comm_idle(optimizer->context->comm, &clock, pending));
    else
      return HALAY_OK;
  }
}
