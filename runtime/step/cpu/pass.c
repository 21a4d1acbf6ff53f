#include "runtime/step/cpu/pass.h"

#include "collectives/transport/host/pipeline.h"
#include "kernels/ops.h"
#include "runtime/step/batch/gradients.h"
#include "runtime/step/launch.h"

typedef struct pass_state {
  host_pipeline base;
  halay_optimizer *optimizer;
  pass pass;
  size_t next_bucket;
  route route; /* of the bucket that is being sliced */
  bool has_more_slices;
  slice slices[MAX_IN_FLIGHT];
} pass_state;

static const comm_topology *topology_of(const pass_state *self) {
  return &self->base.comm->topology;
}

static kernel_args args_for(const pass_state *self, const slice *one, kernel_op op, int owner) {
  kernel_args args =
      block_args(self->optimizer, op, one->first_blocks[owner], one->end_blocks[owner]);
  args.origin = args.tables->blocks[args.first_block].flat;
  /* Before the step's header, the ranks do not know which tensors are frozen. */
  args.includes_frozen = args.single_threaded = self->pass.is_early;
  return args;
}

/* This rank's own shard is read where it lies, unless the transport sums it, it must be rounded as
 * the others are, or it is in an accumulator. */
static bool packs_own_shard(const pass_state *self, const route *how) {
  return how->reduce_scatter.is_staged &&
         (how->transport->reduces_locally || how->reduce_scatter.type != how->section->dtype ||
          gradients_accumulated(self->optimizer, how->section));
}

static halay_status reduce_locally(const transfer *arrived, int owner, const void *const *copies,
                                   int count, void *partial) {
  const pass_state *self = arrived->user;
  const slice *one = &self->slices[arrived->buffer_index];
  kernel_args args = args_for(self, one, KERNEL_PACK, owner);
  args.sources = copies;
  args.source_count = count;
  args.source_type = one->route.reduce_scatter.type;
  args.destinations = &partial;
  args.destination_count = 1;
  args.destination_type = one->route.source_type;
  return launch(self->optimizer, &args);
}

/* Every rank skips the same buckets: another algorithm's, and those of only frozen tensors. */
static bool find_next_slice(pass_state *self) {
  halay_optimizer *optimizer = self->optimizer;
  workspace *work = &optimizer->work;
  while (!self->has_more_slices && self->next_bucket < optimizer->layout.plan.bucket_count) {
    size_t bucket = self->next_bucket++;
    bucket_progress *progress = &work->progress[bucket];
    const section *part = section_at(optimizer, optimizer->layout.plan.buckets[bucket].section);
    if (!algorithm_matches(part->algorithm, self->pass.algorithm)) continue;
    if (self->pass.is_early ? !progress->is_due
                            : !is_bucket_active(work, &optimizer->layout.plan, bucket))
      continue;
    if (self->pass.op == KERNEL_SUM && progress->is_summed) continue;
    self->route = route_choose(self->optimizer, self->pass, bucket);
    self->has_more_slices = true;
    for (int rank = 0; rank < topology_of(self)->size; rank++)
      work->next_blocks[rank] = route_first_block(&self->route, &optimizer->layout.plan, rank);
    progress->is_summed |= writes_sum(self->pass.op) && !self->route.discards_sum;
  }
  return self->has_more_slices;
}

/* When data travels one way only, the reader keeps a copy of each line of the staging, which the
 * writer must then invalidate. Between cores that share no cache, that triples a step's time. */
static bool bypasses_cache(const route *how, route_direction written) {
  return how->transport->is_direct && written.is_staged &&
         how->reduce_scatter.is_used != how->allgather.is_used;
}

static halay_status pack(host_pipeline *base, transfer *next, host_transport **transport) {
  pass_state *self = (pass_state *)base;
  if (!find_next_slice(self)) return HALAY_OK;
  slice *one = &self->slices[next->buffer_index];
  *transport = self->route.transport;
  self->has_more_slices = route_slice(self->optimizer, &self->route, one, next);
  next->reduce_locally = reduce_locally;
  const float *accumulated = gradients_accumulated(self->optimizer, self->route.section);
  for (int owner = 0; self->route.reduce_scatter.is_staged && owner < topology_of(self)->size;
       owner++) {
    if (one->first_blocks[owner] == one->end_blocks[owner]) continue;
    if (owner == topology_of(self)->rank && !packs_own_shard(self, &self->route)) continue;
    kernel_args args = args_for(self, one, KERNEL_PACK, owner);
    args.sources = (const void *const[]){accumulated ? accumulated + args.origin : NULL};
    args.source_type = HALAY_F32;
    args.destinations = (void *const[]){shard_in(&next->reduce_scatter, owner)};
    args.destination_count = 1;
    args.destination_type = self->route.reduce_scatter.type;
    args.streaming = bypasses_cache(&self->route, self->route.reduce_scatter);
    TRY(launch(self->optimizer, &args));
  }
  return HALAY_OK;
}

static halay_status compute(host_pipeline *base, const transfer *arrived) {
  const pass_state *self = (pass_state *)base;
  const slice *one = &self->slices[arrived->buffer_index];
  const route *how = &one->route;
  int me = topology_of(self)->rank;
  if (packs_own_shard(self, how) && !how->transport->reduces_locally)
    base->pointers->sources[me] = shard_in(&arrived->reduce_scatter, me);
  kernel_args args = args_for(self, one, how->stages_own_sum ? KERNEL_PACK : self->pass.op, me);
  if (!how->reads_own_gradients) {
    args.sources = base->pointers->sources;
    args.source_count = base->pointers->source_count;
    args.source_type = how->source_type;
  }
  args.destinations = base->pointers->destinations;
  args.destination_count = base->pointers->destination_count;
  args.destination_type = how->allgather.type;
  args.may_fuse_apply = how->may_fuse_apply;
  args.discards_sum = how->discards_sum;
  args.wants_statistics = !self->pass.is_early && op_takes_statistics(self->optimizer, args.op);
  args.streaming = self->pass.allgathers != ALLGATHER_SUMS && !how->section->is_adopted;
  args.streaming |= bypasses_cache(how, how->allgather);
  return launch(self->optimizer, &args);
}

static halay_status unpack(host_pipeline *base, const transfer *arrived) {
  const pass_state *self = (pass_state *)base;
  const slice *one = &self->slices[arrived->buffer_index];
  if (!one->route.allgather.is_staged) return HALAY_OK;
  kernel_op op = self->pass.allgathers == ALLGATHER_WEIGHTS ? KERNEL_UNPACK_WEIGHTS : KERNEL_SUM;
  shard_range wanted = op == KERNEL_SUM ? self->optimizer->layout.holders.held
                                        : (shard_range){0, topology_of(self)->size};
  for (int sender = wanted.first; sender < wanted.end; sender++) {
    if (one->first_blocks[sender] == one->end_blocks[sender]) continue;
    if (sender == topology_of(self)->rank && !one->route.stages_own_sum) continue;
    kernel_args args = args_for(self, one, op, sender);
    args.sources = (const void *const[]){shard_in(&arrived->allgather, sender)};
    args.source_type = one->route.allgather.type;
    args.streaming = op == KERNEL_UNPACK_WEIGHTS;
    TRY(launch(self->optimizer, &args));
  }
  return HALAY_OK;
}

halay_status cpu_pass_run(halay_optimizer *optimizer, pass what) {
  communicator *comm = what.is_local ? optimizer->context->local.comm : optimizer->context->comm;
  pass_state self = {
      .base = {comm, &optimizer->work.pointers, .opens_first = true, pack, compute, unpack},
      .optimizer = optimizer,
      .pass = what};
  return host_pipeline_run(&self.base);
}
