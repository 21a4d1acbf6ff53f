#include "runtime/gpu/bucket.h"

#include "collectives/gpu/link.h"
#include "runtime/gpu/workspace.h"
#include "runtime/launch.h"

typedef struct journey {
  halay_optimizer *optimizer;
  const plan_bucket *bucket;
  gpu_link *link;
  int rank, ranks;
  bool is_staged;
  char *parts; /* a shard for each rank: the tensors' own memory, or staging if they are adopted */
  size_t shard_bytes;
} journey;

static journey set_out(halay_optimizer *optimizer, const plan_bucket *bucket, bool with_gradients) {
  const halay_context *context = optimizer->context;
  const section *part = section_at(optimizer, bucket->section);
  size_t offset = (with_gradients ? part->grad_offset : 0) + bucket->flat * sizeof(float);
  return (journey){.optimizer = optimizer,
                   .bucket = bucket,
                   .link = context->gpu->link,
                   .rank = context->layout->rank,
                   .ranks = context->layout->size,
                   .is_staged = part->is_adopted,
                   .parts = part->is_adopted ? optimizer->work.on_gpu->staging
                                             : part->memory.memory + offset,
                   .shard_bytes = bucket->byte_cuts[1]};
}

/* Frozen tensors travel too: a reduction may start before the ranks know which those are. */
static kernel_job shards_job(const journey *self, kernel_op op, int first_owner, int end_owner) {
  const size_t *cuts = self->bucket->block_cuts;
  kernel_job job = blocks_job(self->optimizer, op, cuts[first_owner], cuts[end_owner]);
  job.origin = self->bucket->flat;
  job.ignores_rules = true;
  return job;
}

static halay_status pack(const journey *self, kernel_op op, int first_owner, int end_owner) {
  if (!self->is_staged) return HALAY_OK;
  kernel_job job = shards_job(self, op, first_owner, end_owner);
  job.destinations = (void *const[]){self->parts};
  job.destination_count = 1;
  return launch_on(self->optimizer, &job, self->link->stream);
}

static halay_status unpack(const journey *self, kernel_op op, int first_owner, int end_owner) {
  if (!self->is_staged) return HALAY_OK;
  kernel_job job = shards_job(self, op, first_owner, end_owner);
  job.sources = (const void *const[]){self->parts};
  return launch_on(self->optimizer, &job, self->link->stream);
}

static char *copy_from(const journey *self, int rank) {
  char *copies = rank == self->rank ? self->parts : self->optimizer->work.on_gpu->inbox;
  return copies + (size_t)rank * self->shard_bytes;
}

/* Sums the copies from rank `first` on, `gap` ranks apart, as many as a kernel takes. */
static halay_status sum_group(const journey *self, int first, int gap, void *destination) {
  const void *sources[MAX_GPU_OPERANDS];
  kernel_job job = shards_job(self, KERNEL_PACK, self->rank, self->rank + 1);
  job.origin += (size_t)self->rank * self->shard_bytes / sizeof(float);
  job.sources = sources;
  job.source_count = 0;
  for (int rank = first; rank < self->ranks && job.source_count < MAX_GPU_OPERANDS; rank += gap)
    sources[job.source_count++] = copy_from(self, rank);
  job.destinations = &destination;
  job.destination_count = 1;
  return launch_on(self->optimizer, &job, self->link->stream);
}

/* Each group is a whole subtree of the pairwise sum, and leaves its result in its first copy. */
static halay_status sum_in_fixed_order(const journey *self) {
  gpu_link *link = self->link;
  parcel *parcels = self->optimizer->work.on_gpu->parcels;
  for (int rank = 0; rank < self->ranks; rank++)
    parcels[rank] = (parcel){self->parts + (size_t)rank * self->shard_bytes, self->shard_bytes,
                             copy_from(self, rank), self->shard_bytes};
  TRY(link->exchange(link, parcels));
  int gap = 1;
  for (; gap * MAX_GPU_OPERANDS < self->ranks; gap *= MAX_GPU_OPERANDS)
    for (int first = 0; first + gap < self->ranks; first += gap * MAX_GPU_OPERANDS)
      TRY(sum_group(self, first, gap, copy_from(self, first)));
  TRY(sum_group(self, 0, gap, copy_from(self, self->rank)));
  return self->optimizer->replicated ? link->allgather(link, self->parts, self->shard_bytes)
                                     : HALAY_OK;
}

static halay_status sum(const journey *self) {
  size_t shard_length = self->shard_bytes / sizeof(float);
  if (self->optimizer->work.on_gpu->inbox) return sum_in_fixed_order(self);
  if (self->optimizer->replicated)
    return self->link->allreduce(self->link, (float *)self->parts,
                                 shard_length * (size_t)self->ranks);
  return self->link->reduce_scatter(self->link, (float *)self->parts, shard_length);
}

halay_status bucket_reduce(halay_optimizer *optimizer, const plan_bucket *bucket) {
  journey self = set_out(optimizer, bucket, true);
  TRY(pack(&self, KERNEL_PACK, 0, self.ranks));
  TRY(sum(&self));
  if (optimizer->replicated) return unpack(&self, KERNEL_SUM, 0, self.ranks);
  return unpack(&self, KERNEL_SUM, self.rank, self.rank + 1);
}

halay_status bucket_publish(halay_optimizer *optimizer, const plan_bucket *bucket) {
  journey self = set_out(optimizer, bucket, false);
  TRY(pack(&self, KERNEL_PACK_WEIGHTS, self.rank, self.rank + 1));
  TRY(self.link->allgather(self.link, self.parts, self.shard_bytes));
  TRY(unpack(&self, KERNEL_UNPACK_WEIGHTS, 0, self.rank));
  return unpack(&self, KERNEL_UNPACK_WEIGHTS, self.rank + 1, self.ranks);
}
