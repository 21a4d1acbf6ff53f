#include "runtime/step/gpu/bucket.h"

#include "collectives/transport/gpu/fixed_order_sum.h"
#include "core/device/dtype.h"
#include "runtime/step/batch/gradients.h"
#include "runtime/step/gpu/holders.h"
#include "runtime/step/gpu/workspace.h"
#include "runtime/step/launch.h"

typedef struct bucket_transfer {
  halay_optimizer *optimizer;
  const plan_bucket *bucket;
  gpu_transport *transport;
  const staging_area *area;
  /* A transfer that needs kernels runs on the area's stream, and any other on the transport's. */
  stream_handle stream;
  int rank, ranks;
  halay_dtype type;
  bool is_staged;
  char *shards; /* a shard for each rank: the tensors' own memory, or staging */
  size_t shard_length, shard_bytes;
} bucket_transfer;

/* `is_in_tensors` is false for data that lies in an accumulator. */
static bucket_transfer plan_transfer(halay_optimizer *optimizer, size_t index, halay_dtype type,
                                     bool with_gradients, bool is_in_tensors) {
  const halay_context *context = optimizer->context;
  const gpu_workspace *work = optimizer->work.gpu;
  const plan_bucket *bucket = &optimizer->layout.plan.buckets[index];
  const section *part = section_at(optimizer, bucket->section);
  size_t offset = (with_gradients ? part->grad_offset : 0) + bucket->flat * dtype_bytes(type);
  bool is_staged = (with_gradients ? stages_gradients(part) : part->is_adopted) ||
                   type != part->dtype || !is_in_tensors;
  bool has_kernels = is_staged || (with_gradients &&
                                   (type != HALAY_F32 || gpu_sums_in_fixed_order(optimizer, type)));
  const staging_area *area = &work->areas[index % STAGING_AREAS];
  gpu_transport *transport =
      with_gradients ? context->gpu->transport : holders_transport(optimizer);
  return (bucket_transfer){.optimizer = optimizer,
                           .bucket = bucket,
                           .transport = transport,
                           .area = area,
                           .stream = has_kernels ? area->stream : transport->stream,
                           .rank = context->topology->rank,
                           .ranks = context->topology->size,
                           .type = type,
                           .is_staged = is_staged,
                           .shards = is_staged ? area->packed : part->memory.memory + offset,
                           .shard_length = bucket->cuts[1],
                           .shard_bytes = bucket->cuts[1] * dtype_bytes(type)};
}

static halay_status order(const bucket_transfer *self, stream_handle later, stream_handle earlier) {
  if (later == earlier) return HALAY_OK;
  const gpu_device *device = self->optimizer->context->gpu->device;
  TRY(device->record(device, self->area->event, earlier));
  return device->wait(device, later, self->area->event);
}

/* Queues a collective after the bucket's earlier kernels, and before its later ones. */
#define TRY_ON_TRANSPORT(self, call)                                                               \
  do {                                                                                             \
    TRY(order(self, (self)->transport->stream, (self)->stream));                                   \
    TRY(call);                                                                                     \
    TRY(order(self, (self)->stream, (self)->transport->stream));                                   \
  } while (0)

static span all_shards(const bucket_transfer *self) {
  return (span){self->shards, (size_t)self->ranks * self->shard_bytes};
}

/* Frozen tensors travel too: a reduction may start before the ranks know which those are. */
static kernel_args shard_args(const bucket_transfer *self, kernel_op op, int first_shard,
                              int end_shard) {
  const size_t *cuts = self->bucket->block_cuts;
  kernel_args args = block_args(self->optimizer, op, cuts[first_shard], cuts[end_shard]);
  args.origin = self->bucket->flat;
  args.source_type = args.destination_type = self->type;
  args.includes_frozen = true;
  return args;
}

static halay_status pack(const bucket_transfer *self, kernel_args args) {
  if (!self->is_staged) return HALAY_OK;
  args.destinations = (void *const[]){self->shards};
  args.destination_count = 1;
  return launch_on(self->optimizer, &args, self->stream);
}

static halay_status unpack(const bucket_transfer *self, kernel_op op, int first_shard,
                           int end_shard) {
  /* A 16-bit sum is widened for the update even if it was made in place. */
  if (!self->is_staged && (op != KERNEL_SUM || self->type == HALAY_F32)) return HALAY_OK;
  kernel_args args = shard_args(self, op, first_shard, end_shard);
  args.sources = (const void *const[]){self->shards};
  if (op == KERNEL_UNPACK_WEIGHTS) args.abort_flag = self->area->abort_flag;
  return launch_on(self->optimizer, &args, self->stream);
}

/* Leaves the sums of the shards that this rank holds where the update reads them. */
static halay_status unpack_sums(const bucket_transfer *self) {
  shard_range held = self->optimizer->layout.holders.held;
  return unpack(self, KERNEL_SUM, held.first, held.end);
}

/* A sum that is wider than its terms goes into the half of the inbox that they leave free. */
static char *place_for_sum(const bucket_transfer *self, halay_dtype sum_type) {
  return sum_type == self->type ? self->shards + (size_t)self->rank * self->shard_bytes
                                : self->area->inbox + all_shards(self).bytes;
}

/* KERNEL_SUM stores the sum where the update reads it. It can add up to MAX_GPU_OPERANDS copies as
 * it does so, which saves a pass. More copies are reduced first. */
static halay_status store_own_sum(const bucket_transfer *self, const shard_exchange *exchange) {
  const void *sources[MAX_GPU_OPERANDS];
  kernel_args args = shard_args(self, KERNEL_SUM, self->rank, self->rank + 1);
  args.origin += (size_t)self->rank * self->shard_length;
  args.sources = sources;
  if (self->ranks <= MAX_GPU_OPERANDS) {
    args.source_count = self->ranks;
    for (int rank = 0; rank < self->ranks; rank++)
      sources[rank] =
          (rank == self->rank ? self->shards : exchange->inbox) + (size_t)rank * self->shard_bytes;
  } else {
    char *sum = place_for_sum(self, HALAY_F32);
    TRY(fixed_order_reduce(exchange, &(reduce_spec){HALAY_SUM, self->type, HALAY_F32, 1, 1, 1}, sum,
                           self->stream));
    sources[0] = sum;
    args.source_type = HALAY_F32;
  }
  return launch_on(self->optimizer, &args, self->stream);
}

static halay_status allgather_sums(const bucket_transfer *self, const shard_exchange *exchange,
                                   size_t index) {
  halay_dtype type = gradients_sum_type(self->optimizer, self->type);
  char *sum = place_for_sum(self, type);
  TRY(fixed_order_reduce(exchange, &(reduce_spec){HALAY_SUM, self->type, type, 1, 1, 1}, sum,
                         self->stream));
  bucket_transfer back = *self;
  if (type != self->type) {
    const gpu_device *device = exchange->gpu->device;
    back = plan_transfer(self->optimizer, index, type, true, true);
    back.stream = self->stream; /* the sum was made on this stream */
    TRY(device->copy(device, place_for_sum(&back, type), sum, back.shard_bytes, back.stream));
  }
  span shards = all_shards(&back);
  TRY_ON_TRANSPORT(&back, back.transport->allgather(back.transport, &shards, 1));
  return unpack_sums(&back);
}

static halay_status sum_in_fixed_order(const bucket_transfer *self, size_t index) {
  const halay_context *context = self->optimizer->context;
  shard_exchange exchange = {
      context->gpu, self->transport,   context->topology, self->optimizer->work.sendrecvs,
      self->shards, self->area->inbox, self->shard_bytes};
  TRY_ON_TRANSPORT(self, fixed_order_exchange(&exchange));
  return has_state_copies(self->optimizer) ? allgather_sums(self, &exchange, index)
                                           : store_own_sum(self, &exchange);
}

halay_status bucket_reduce(halay_optimizer *optimizer, size_t index, halay_dtype wire_type) {
  const gpu_device *device = optimizer->context->gpu->device;
  const plan_bucket *bucket = &optimizer->layout.plan.buckets[index];
  const float *accumulated =
      gradients_accumulated(optimizer, section_at(optimizer, bucket->section));
  bucket_transfer self = plan_transfer(optimizer, index, wire_type, true, !accumulated);
  TRY(device->wait(device, self.stream, optimizer->work.gpu->buckets[index].completed));
  kernel_args packing = shard_args(&self, KERNEL_PACK, 0, self.ranks);
  packing.sources = (const void *const[]){accumulated ? accumulated + bucket->flat : NULL};
  packing.source_type = HALAY_F32;
  TRY(pack(&self, packing));
  if (gpu_sums_in_fixed_order(optimizer, wire_type)) return sum_in_fixed_order(&self, index);
  gpu_transport *transport = self.transport;
  bool is_fully_sharded = holders_transport(optimizer) == transport;
  if (is_fully_sharded)
    TRY_ON_TRANSPORT(
        &self, transport->reduce_scatter(transport, self.shards, self.shard_length, wire_type));
  else
    TRY_ON_TRANSPORT(
        &self, transport->allreduce(transport, self.shards, bucket->cuts[self.ranks], wire_type));
  return unpack_sums(&self);
}

static bucket_transfer plan_weights_transfer(halay_optimizer *optimizer, size_t index) {
  const section *part = section_at(optimizer, optimizer->layout.plan.buckets[index].section);
  return plan_transfer(optimizer, index, part->dtype, false, true);
}

/* Packs the weights that this rank holds, allgathers them, and unpacks the rest. */
static halay_status allgather_through_staging(const bucket_transfer *self) {
  shard_range held = self->optimizer->layout.holders.held;
  span shards = all_shards(self);
  TRY(pack(self, shard_args(self, KERNEL_PACK_WEIGHTS, held.first, held.end)));
  TRY_ON_TRANSPORT(self, holders_allgather(self->optimizer, &shards, 1));
  /* An aborted allgather leaves garbage in the staging, which must not reach the weights. */
  TRY(watchdog_copy_abort_flag(self->optimizer->context->gpu->watchdog, self->area->abort_flag,
                               self->stream));
  TRY(unpack(self, KERNEL_UNPACK_WEIGHTS, 0, held.first));
  return unpack(self, KERNEL_UNPACK_WEIGHTS, held.end, self->ranks);
}

static halay_status allgather_staged(halay_optimizer *optimizer, size_t index) {
  const gpu_device *device = optimizer->context->gpu->device;
  const gpu_bucket *bucket = &optimizer->work.gpu->buckets[index];
  bucket_transfer self = plan_weights_transfer(optimizer, index);
  if (bucket->is_active) TRY(allgather_through_staging(&self));
  return device->record(device, bucket->allgathered, self.stream);
}

static halay_status allgather_in_place(halay_optimizer *optimizer, size_t first, size_t end) {
  const gpu_context *gpu = optimizer->context->gpu;
  const gpu_bucket *buckets = optimizer->work.gpu->buckets;
  span spans[MAX_SPANS];
  size_t count = 0;
  for (size_t index = first; index < end; index++) {
    bucket_transfer self = plan_weights_transfer(optimizer, index);
    if (buckets[index].is_active) spans[count++] = all_shards(&self);
  }
  if (count > 0) TRY(holders_allgather(optimizer, spans, count));
  for (size_t index = first; index < end; index++)
    TRY(gpu->device->record(gpu->device, buckets[index].allgathered,
                            holders_transport(optimizer)->stream));
  return HALAY_OK;
}

bool bucket_allgathers_in_place(const halay_optimizer *optimizer, size_t index) {
  return !section_at(optimizer, optimizer->layout.plan.buckets[index].section)->is_adopted;
}

halay_status bucket_allgather(halay_optimizer *optimizer, size_t first, size_t end) {
  return bucket_allgathers_in_place(optimizer, first) ? allgather_in_place(optimizer, first, end)
                                                      : allgather_staged(optimizer, first);
}
