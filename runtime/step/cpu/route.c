#include "runtime/step/cpu/route.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "runtime/step/batch/gradients.h"

/* Up to this many ranks, the update sums the 16-bit gradients a second time, which costs less than
 * having the norm pass store the sum. */
enum { MAX_RANKS_TO_SUM_TWICE = 4 };

route route_choose(const halay_optimizer *optimizer, pass what, size_t bucket) {
  const workspace *work = &optimizer->work;
  const section *part = section_at(optimizer, optimizer->layout.plan.buckets[bucket].section);
  bool is_narrow = part->dtype != HALAY_F32;
  bool as_float32 = what.is_early ? work->progress[bucket].as_float32
                                  : optimizer->batch.agreed.travels_as_float32;
  halay_dtype wire = gradients_wire_type(optimizer, part, as_float32);
  route how = {.bucket = &optimizer->layout.plan.buckets[bucket],
               .section = part,
               .transport = what.is_local ? part->local_transport : part->transport,
               .reads_own_gradients =
                   !what.is_early && optimizer->batch.agreed.are_gradients_equal};
  if (reads_sources(what.op) && !work->progress[bucket].is_summed && !how.reads_own_gradients)
    how.reduce_scatter = (route_direction){
        true, stages_gradients(part) || wire != part->dtype || (is_narrow && as_float32), wire,
        part->grad_offset};

  halay_dtype sum_type = gradients_sum_type(optimizer, wire);
  how.source_type = how.transport->reduces_locally ? sum_type : wire;

  /* A kernel can apply a tensor's direction in the first pass only if the weights need no
   * unpacking. With the message transport, those weights travel with the rest in the last pass. */
  how.may_fuse_apply =
      has_trust_ratios(what.op) && !part->is_adopted && !optimizer->batch.agreed.wants_statistics;
  if (what.allgathers == ALLGATHER_WEIGHTS || (how.may_fuse_apply && how.transport->is_direct))
    how.allgather = (route_direction){true, part->is_adopted, part->dtype, 0};
  if (what.allgathers == ALLGATHER_SUMS && how.reduce_scatter.is_used) {
    bool is_staged = stages_gradients(part) || is_narrow || sum_type != HALAY_F32;
    how.allgather = (route_direction){true, is_staged, sum_type, part->grad_offset};
    how.stages_own_sum = is_staged && optimizer->context->topology->host_count > 1;
  }

  bool sums_twice = is_narrow && how.transport->is_direct && how.reduce_scatter.is_used &&
                    !how.reduce_scatter.is_staged && !how.allgather.is_used &&
                    optimizer->layout.plan.ranks <= MAX_RANKS_TO_SUM_TWICE;
  how.discards_sum = what.op == KERNEL_SUM_NORM && (sums_twice || how.reads_own_gradients);
  return how;
}

static size_t staged_width(route_direction one) {
  return one.is_staged ? dtype_bytes(one.type) : 0;
}

/* Results can overwrite their sources in staging only if both types have the same width. */
static bool directions_share_staging(const route *how) {
  return staged_width(how->reduce_scatter) == staged_width(how->allgather);
}

static size_t slice_capacity(const route *how) {
  size_t width = staged_width(how->reduce_scatter) +
                 (directions_share_staging(how) ? 0 : staged_width(how->allgather));
  return width == 0 ? SIZE_MAX : how->transport->staging_bytes / width;
}

/* Sets where each rank's shard starts and ends, in `tables`, which has room for both lists. Returns
 * how many bytes of staging the phase takes. */
static size_t place_shards(const plan *planned, const slice *self, route_direction one,
                           size_t staged_at, size_t *tables, shard_map *where) {
  if (!one.is_used) return 0;
  const section *part = self->route.section;
  int ranks = self->route.transport->comm->topology.size;
  size_t *starts = tables;
  size_t *ends = tables + ranks;
  size_t width = dtype_bytes(one.type);
  size_t packed = 0;
  *where = one.is_staged ? (shard_map){&self->route.transport->staging, staged_at, starts, ends}
                         : (shard_map){&part->memory, one.offset, starts, ends};
  for (int rank = 0; rank < ranks; rank++) {
    starts[rank] = ends[rank] = 0;
    if (self->first_blocks[rank] == self->end_blocks[rank]) continue;
    size_t flat = planned->blocks[self->first_blocks[rank]].flat;
    const kernel_block *last = &planned->blocks[self->end_blocks[rank] - 1];
    size_t bytes = (last->flat + plan_padded_length(last->length) - flat) * width;
    starts[rank] = one.is_staged ? packed : flat * width;
    ends[rank] = starts[rank] + bytes;
    packed += bytes;
  }
  return one.is_staged ? packed : 0;
}

/* Each rank gets an equal share of the staging, or one block if its share is less and one still
 * fits. */
static bool take_blocks(const plan *planned, const slice *self, size_t *next) {
  size_t capacity = slice_capacity(&self->route);
  int ranks = self->route.transport->comm->topology.size;
  size_t share = max_size(capacity / (size_t)ranks, BLOCK_LENGTH);
  bool has_more = false;
  size_t left = capacity;
  for (int rank = 0; rank < ranks; rank++) {
    size_t end = route_first_block(&self->route, planned, rank + 1);
    self->first_blocks[rank] = next[rank];
    if (capacity == SIZE_MAX) next[rank] = end;
    for (size_t room = min_size(share, left); next[rank] < end; next[rank]++) {
      size_t length = plan_padded_length(planned->blocks[next[rank]].length);
      if (length > room) break;
      room -= length;
      left -= length;
    }
    self->end_blocks[rank] = next[rank];
    has_more |= next[rank] < end;
  }
  return has_more;
}

bool route_slice(const halay_optimizer *optimizer, const route *how, slice *result,
                 transfer *next) {
  const slice_lists *lists = &optimizer->work.slices[next->buffer_index];
  *result = (slice){*how, lists->first_blocks, lists->end_blocks};
  bool has_more = take_blocks(&optimizer->layout.plan, result, optimizer->work.next_blocks);
  size_t staged_at = (size_t)next->buffer_index * how->transport->staging_bytes;
  size_t taken = place_shards(&optimizer->layout.plan, result, how->reduce_scatter, staged_at,
                              lists->reduce_scatter_bounds, &next->reduce_scatter);
  if (!directions_share_staging(how)) staged_at += taken;
  place_shards(&optimizer->layout.plan, result, how->allgather, staged_at, lists->allgather_bounds,
               &next->allgather);
  next->staged = how->allgather.is_staged;
  next->width = dtype_bytes(how->reduce_scatter.type);
  next->partial_width = dtype_bytes(how->source_type);
  return has_more;
}
