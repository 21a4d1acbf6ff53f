#include "runtime/step/cpu/route.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "runtime/step/gradients.h"

/* On more ranks, reading all their 16-bit gradients again costs more than keeping the sum. */
enum { MAX_RANKS_TO_SUM_TWICE = 4 };

route route_choose(const halay_optimizer *optimizer, pass what, size_t bucket) {
  const workspace *work = &optimizer->work;
  const section *part = section_at(optimizer, work->plan.buckets[bucket].section);
  bool is_narrow = part->dtype != HALAY_F32;
  bool is_wide = what.is_early ? work->progress[bucket].is_wide : work->is_wide;
  halay_dtype wire = gradients_wire_type(optimizer, part, is_wide);
  route way = {.bucket = &work->plan.buckets[bucket], .section = part};
  if (what.op != KERNEL_LAMB_APPLY && !work->progress[bucket].is_summed)
    way.gather = (leg){true, part->is_adopted || wire != part->dtype || (is_narrow && is_wide),
                       wire, part->grad_offset};

  /* A host's sum is rounded only on request, and never to float16, which it could overflow. */
  bool rounds_partials = optimizer->compression && wire == HALAY_BF16;
  way.source_type = part->transport->combines && !rounds_partials ? HALAY_F32 : wire;

  /* LAMB can finish a tensor in its first pass only if the weights need no unpacking later. Over
   * messages they travel with the rest in the last pass. */
  way.may_finish = what.op == KERNEL_LAMB_MOMENTS && !part->is_adopted && !work->measures;
  if (what.publishes == PUBLISH_WEIGHTS || (way.may_finish && part->transport->is_direct))
    way.publish = (leg){true, part->is_adopted, part->dtype, 0};
  if (what.publishes == PUBLISH_SUMS && way.gather.is_used)
    way.publish = (leg){true, part->is_adopted || is_narrow, HALAY_F32, part->grad_offset};

  way.forgets_sum = what.op == KERNEL_SUM_NORM && is_narrow && part->transport->is_direct &&
                    way.gather.is_used && !way.gather.is_staged && !way.publish.is_used &&
                    work->ranks <= MAX_RANKS_TO_SUM_TWICE;
  return way;
}

static size_t staged_width(leg one) { return one.is_staged ? dtype_bytes(one.type) : 0; }

/* Results can replace their sources in staging only if they are as wide. */
static bool legs_share_staging(const route *way) {
  return staged_width(way->gather) == staged_width(way->publish);
}

static size_t slice_capacity(const route *way) {
  size_t width =
      staged_width(way->gather) + (legs_share_staging(way) ? 0 : staged_width(way->publish));
  return width == 0 ? SIZE_MAX : way->section->transport->staging_bytes / width;
}

/* `tables` has room for two. Returns how many bytes of staging the leg takes. */
static size_t lay_out(const workspace *work, const slice *self, leg one, size_t staged_at,
                      size_t *tables, place *where) {
  if (!one.is_used) return 0;
  const section *part = self->route.section;
  size_t *starts = tables;
  size_t *ends = tables + work->ranks;
  size_t width = dtype_bytes(one.type);
  size_t packed = 0;
  *where = one.is_staged ? (place){&part->transport->staging, staged_at, starts, ends}
                         : (place){&part->memory, one.offset, starts, ends};
  for (int rank = 0; rank < work->ranks; rank++) {
    starts[rank] = ends[rank] = 0;
    if (self->first_blocks[rank] == self->end_blocks[rank]) continue;
    size_t flat = work->plan.blocks[self->first_blocks[rank]].flat;
    const kernel_block *last = &work->plan.blocks[self->end_blocks[rank] - 1];
    size_t bytes = (last->flat + plan_padded_length(last->length) - flat) * width;
    starts[rank] = one.is_staged ? packed : flat * width;
    ends[rank] = starts[rank] + bytes;
    packed += bytes;
  }
  return one.is_staged ? packed : 0;
}

/* Each rank gets its share of the room, or at least a block while there is room for one. */
static bool take_blocks(const workspace *work, const slice *self, size_t *next) {
  size_t capacity = slice_capacity(&self->route);
  size_t share = max_size(capacity / (size_t)work->ranks, BLOCK_LENGTH);
  bool has_more = false;
  size_t left = capacity;
  for (int rank = 0; rank < work->ranks; rank++) {
    size_t end = self->route.bucket->block_cuts[rank + 1];
    self->first_blocks[rank] = next[rank];
    if (capacity == SIZE_MAX) next[rank] = end;
    for (size_t room = min_size(share, left); next[rank] < end; next[rank]++) {
      size_t length = plan_padded_length(work->plan.blocks[next[rank]].length);
      if (length > room) break;
      room -= length;
      left -= length;
    }
    self->end_blocks[rank] = next[rank];
    has_more |= next[rank] < end;
  }
  return has_more;
}

bool route_slice(const halay_optimizer *optimizer, const route *way, int slot, size_t *next,
                 slice *result) {
  const workspace *work = &optimizer->work;
  size_t ranks = (size_t)work->ranks;
  size_t *tables = work->rank_tables + (1 + (size_t)slot * TABLES_PER_SLOT) * ranks;
  *result = (slice){*way, tables, tables + ranks, {.staged = way->publish.is_staged, .slot = slot}};
  bool has_more = take_blocks(work, result, next);
  size_t staged_at = (size_t)slot * way->section->transport->staging_bytes;
  size_t taken =
      lay_out(work, result, way->gather, staged_at, tables + 2 * ranks, &result->transfer.gather);
  if (!legs_share_staging(way)) staged_at += taken;
  lay_out(work, result, way->publish, staged_at, tables + 4 * ranks, &result->transfer.publish);
  return has_more;
}
