#include "runtime/gpu/bucket.h"

#include "collectives/gpu/link.h"
#include "core/dtype.h"
#include "runtime/gpu/workspace.h"
#include "runtime/gradients.h"
#include "runtime/launch.h"

typedef struct journey {
  halay_optimizer *optimizer;
  const plan_bucket *bucket;
  gpu_link *link;
  int rank, ranks;
  halay_dtype type;
  bool is_staged;
  char *parts; /* a shard for each rank: the tensors' own memory, or staging */
  size_t shard_length, shard_bytes;
} journey;

/* `is_in_tensors` is false for what lies in accumulators or scratch. */
static journey set_out(halay_optimizer *optimizer, const plan_bucket *bucket, halay_dtype type,
                       bool with_gradients, bool is_in_tensors) {
  const halay_context *context = optimizer->context;
  const section *part = section_at(optimizer, bucket->section);
  size_t offset = (with_gradients ? part->grad_offset : 0) + bucket->flat * dtype_bytes(type);
  bool is_staged = part->is_adopted || type != part->dtype || !is_in_tensors;
  return (journey){.optimizer = optimizer,
                   .bucket = bucket,
                   .link = context->gpu->link,
                   .rank = context->layout->rank,
                   .ranks = context->layout->size,
                   .type = type,
                   .is_staged = is_staged,
                   .parts =
                       is_staged ? optimizer->work.on_gpu->staging : part->memory.memory + offset,
                   .shard_length = bucket->cuts[1],
                   .shard_bytes = bucket->cuts[1] * dtype_bytes(type)};
}

/* Frozen tensors travel too: a reduction may start before the ranks know which those are. */
static kernel_job shards_job(const journey *self, kernel_op op, int first_owner, int end_owner) {
  const size_t *cuts = self->bucket->block_cuts;
  kernel_job job = blocks_job(self->optimizer, op, cuts[first_owner], cuts[end_owner]);
  job.origin = self->bucket->flat;
  job.source_type = job.destination_type = self->type;
  job.ignores_rules = true;
  return job;
}

static halay_status pack(const journey *self, kernel_job job) {
  if (!self->is_staged) return HALAY_OK;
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

/* Brings what `packing` reads of each owner's shard to the other ranks. */
static halay_status share(const journey *self, kernel_job packing, kernel_op unpacking) {
  TRY(pack(self, packing));
  TRY(self->link->allgather(self->link, self->parts, self->shard_bytes));
  TRY(unpack(self, unpacking, 0, self->rank));
  return unpack(self, unpacking, self->rank + 1, self->ranks);
}

/* ---- Halay's own sum. Each group of copies, as many as a kernel takes, is a whole subtree. */

static char *copy_from(const journey *self, int rank) {
  char *copies = rank == self->rank ? self->parts : self->optimizer->work.on_gpu->inbox;
  return copies + (size_t)rank * self->shard_bytes;
}

/* A group's float32 sum replaces its first copy, or lies in the half that 16-bit copies leave free.
 */
static char *sum_from(const journey *self, int rank) {
  if (self->type == HALAY_F32) return copy_from(self, rank);
  return self->optimizer->work.on_gpu->inbox + (size_t)self->ranks * self->shard_bytes +
         (size_t)(rank / MAX_GPU_OPERANDS) * self->shard_length * sizeof(float);
}

/* Sums from rank `first` on, `gap` ranks apart. The last sum is kept for the update. */
static halay_status sum_group(const journey *self, int first, int gap, bool is_last) {
  const void *sources[MAX_GPU_OPERANDS];
  kernel_job job = shards_job(self, is_last ? KERNEL_SUM : KERNEL_PACK, self->rank, self->rank + 1);
  job.origin += (size_t)self->rank * self->shard_length;
  job.sources = sources;
  job.source_count = 0;
  for (int rank = first; rank < self->ranks && job.source_count < MAX_GPU_OPERANDS; rank += gap)
    sources[job.source_count++] = gap == 1 ? copy_from(self, rank) : sum_from(self, rank);
  if (gap > 1) job.source_type = HALAY_F32;
  job.destinations = (void *const[]){sum_from(self, first)};
  job.destination_count = !is_last;
  job.destination_type = HALAY_F32;
  return launch_on(self->optimizer, &job, self->link->stream);
}

static halay_status sum_in_fixed_order(const journey *self) {
  parcel *parcels = self->optimizer->work.on_gpu->parcels;
  for (int rank = 0; rank < self->ranks; rank++)
    parcels[rank] = (parcel){self->parts + (size_t)rank * self->shard_bytes, self->shard_bytes,
                             copy_from(self, rank), self->shard_bytes};
  TRY(self->link->exchange(self->link, parcels));
  int gap = 1;
  for (; gap * MAX_GPU_OPERANDS < self->ranks; gap *= MAX_GPU_OPERANDS)
    for (int first = 0; first < self->ranks; first += gap * MAX_GPU_OPERANDS)
      TRY(sum_group(self, first, gap, false));
  TRY(sum_group(self, 0, gap, true));
  if (!self->optimizer->replicated) return HALAY_OK;
  journey back = set_out(self->optimizer, self->bucket, HALAY_F32, true, true);
  kernel_job kept_sums = shards_job(&back, KERNEL_PACK, self->rank, self->rank + 1);
  kept_sums.source_count = 0;
  return share(&back, kept_sums, KERNEL_SUM);
}

halay_status bucket_reduce(halay_optimizer *optimizer, const plan_bucket *bucket,
                           halay_dtype wire_type) {
  const float *accumulated =
      gradients_contribution(optimizer, section_at(optimizer, bucket->section));
  journey self = set_out(optimizer, bucket, wire_type, true, !accumulated);
  kernel_job packing = shards_job(&self, KERNEL_PACK, 0, self.ranks);
  packing.sources = (const void *const[]){accumulated ? accumulated + bucket->flat : NULL};
  packing.source_type = HALAY_F32;
  TRY(pack(&self, packing));
  if (gpu_sums_in_fixed_order(optimizer, wire_type)) return sum_in_fixed_order(&self);
  if (!optimizer->replicated) {
    TRY(self.link->reduce_scatter(self.link, (float *)self.parts, self.shard_length));
    return unpack(&self, KERNEL_SUM, self.rank, self.rank + 1);
  }
  TRY(self.link->allreduce(self.link, (float *)self.parts, bucket->cuts[self.ranks]));
  return unpack(&self, KERNEL_SUM, 0, self.ranks);
}

halay_status bucket_publish(halay_optimizer *optimizer, const plan_bucket *bucket) {
  journey self =
      set_out(optimizer, bucket, section_at(optimizer, bucket->section)->dtype, false, true);
  return share(&self, shards_job(&self, KERNEL_PACK_WEIGHTS, self.rank, self.rank + 1),
               KERNEL_UNPACK_WEIGHTS);
}
