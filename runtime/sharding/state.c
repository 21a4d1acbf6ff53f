#include "runtime/sharding/state.h"

#include "core/containers/hash.h"
#include "core/util.h"
#include "runtime/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The part of a tensor that lies in blocks `first` to `end`, in the tensor's own elements. */
typedef struct element_range {
  size_t start, end;
  size_t first_block;
} element_range;

static element_range range_in_blocks(const halay_param *param, size_t first, size_t end) {
  const kernel_tensor *tensor = &param->optimizer->layout.plan.tensors[param->tensor];
  size_t low = tensor->first_block;
  size_t high = low + tensor->block_count;
  first = min_size(max_size(first, low), high);
  end = min_size(max_size(end, low), high);
  return (element_range){min_size((first - low) * BLOCK_LENGTH, param->length),
                         min_size((end - low) * BLOCK_LENGTH, param->length), first};
}

/* `shard` is one that this rank holds. Hosts with a copy of the state take turns to save it. */
static bool saves_shard(const halay_optimizer *optimizer, int shard) {
  const comm_topology *topology = optimizer->context->topology;
  if (!optimizer->layout.holders.shards_within_host) return shard == topology->rank;
  return shard % topology->host_count == topology->hosts[topology->rank];
}

bool state_next_piece(const halay_param *param, bool only_to_save, state_piece *piece) {
  const plan *planned = &param->optimizer->layout.plan;
  const kernel_tensor *tensor = &planned->tensors[param->tensor];
  shard_range held = param->optimizer->layout.holders.held;
  int stride = only_to_save ? 1 : held.end - held.first;
  int shard = piece->next_shard > 0 ? piece->next_shard : held.first;
  size_t first = max_size(piece->bucket, bucket_of(planned, tensor->first_block));
  for (size_t i = first; i < planned->bucket_count; i++, shard = held.first) {
    const size_t *cuts = planned->buckets[i].block_cuts;
    if (cuts[0] >= tensor->first_block + tensor->block_count) break;
    for (; shard < held.end; shard += stride) {
      if (only_to_save && !saves_shard(param->optimizer, shard)) continue;
      element_range part = range_in_blocks(param, cuts[shard], cuts[shard + stride]);
      if (part.start == part.end) continue;
      *piece = (state_piece){part.start, part.end, planned->blocks[part.first_block].state, i,
                             shard + stride};
      return true;
    }
  }
  return false;
}

size_t state_bucket_count(const halay_param *param) {
  const plan *planned = &param->optimizer->layout.plan;
  const kernel_tensor *tensor = &planned->tensors[param->tensor];
  return bucket_of(planned, tensor->first_block + tensor->block_count - 1) + 1 -
         bucket_of(planned, tensor->first_block);
}

state_piece state_piece_in_bucket(const halay_param *param, size_t nth, int holder) {
  const shard_layout *layout = &param->optimizer->layout;
  size_t bucket = bucket_of(&layout->plan, layout->plan.tensors[param->tensor].first_block) + nth;
  if (bucket >= layout->plan.bucket_count) return (state_piece){0};
  const size_t *cuts = layout->plan.buckets[bucket].block_cuts;
  shard_range held =
      holders_for(layout->strategy, param->optimizer->context->topology, holder).held;
  element_range part = range_in_blocks(param, cuts[held.first], cuts[held.end]);
  if (part.start == part.end) return (state_piece){0};
  return (state_piece){part.start, part.end, .stored = layout->plan.blocks[part.first_block].state};
}

/* Copies this rank's part of a slot from `in`, or else to `out`. */
static halay_status copy_held(const halay_param *param, size_t slot, const float *in, float *out) {
  const halay_optimizer *optimizer = param->optimizer;
  float *state = section_at(optimizer, param->layout.section)->state[slot];
  for (state_piece held = {0}; state_next_piece(param, false, &held);) {
    size_t bytes = (held.end - held.start) * sizeof(float);
    TRY(in ? memory_write(optimizer, state + held.stored, in + held.start, bytes)
           : memory_read(optimizer, out + held.start, state + held.stored, bytes));
  }
  return HALAY_OK;
}

halay_status state_refresh_masters(halay_optimizer *optimizer) {
  bool has_masters = false;
  for (size_t i = 0; i < optimizer->layout.sections.count; i++)
    has_masters |= section_at(optimizer, i)->dtype != HALAY_F32;
  if (!has_masters) return HALAY_OK;
  TRY(memory_await_weights(optimizer));
  return optimizer->executor->launch_on_held(optimizer, KERNEL_REFRESH_MASTERS, ALL_ALGORITHMS,
                                             optimizer->stream);
}

halay_status state_install(const halay_param *param, size_t slot, const float *values) {
  return copy_held(param, slot, values, NULL);
}

void state_describe_written(const halay_param *param, mismatch_details *out) {
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
    if (!slot_name(param, slot)) continue;
    const float *written = param->layout.written_state[slot];
    if (written)
      details_add(out, "written state '%s' of '%s' (hash %016" PRIx64 ")", slot_name(param, slot),
                  param->name, hash_bytes(written, param->length * sizeof(float), 0));
    else
      details_add(out, "unwritten state '%s' of '%s'", slot_name(param, slot), param->name);
  }
}

void state_drop_written(halay_param *param, size_t slot) {
  free(param->layout.written_state[slot]);
  param->layout.written_state[slot] = NULL;
}

halay_status state_accept_written(halay_param *param) {
  for (size_t slot = 0; slot < STATE_SLOTS; slot++)
    if (param->layout.written_state[slot])
      TRY(state_install(param, slot, param->layout.written_state[slot]));
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) state_drop_written(param, slot);
  return HALAY_OK;
}

void state_mark_all(halay_optimizer *optimizer, bool is_written) {
  for (size_t i = 0; !is_written && i < optimizer->model.trained.count; i++)
    trained_at(optimizer, i)->layout.is_written = false;
  optimizer->layout.needs_replica_check = optimizer->layout.is_all_written = is_written;
}

halay_status halay_param_mark_written(halay_param *param) {
  REQUIRE(param);
  if (param->kind != PARAM_VARIABLE)
    param->optimizer->layout.needs_replica_check = param->layout.is_written = true;
  return HALAY_OK;
}

halay_status state_gather(const halay_param *param, size_t slot, float *values) {
  const halay_optimizer *optimizer = param->optimizer;
  const plan *planned = &optimizer->layout.plan;
  int holders = optimizer->layout.holders.count;
  size_t *cuts = optimizer->work.cuts;
  TRY(copy_held(param, slot, NULL, values));
  for (size_t i = 0; i < planned->bucket_count && holders > 1; i++) {
    const size_t *blocks = planned->buckets[i].block_cuts;
    element_range whole = range_in_blocks(param, blocks[0], blocks[planned->ranks]);
    if (whole.start == whole.end) continue;
    for (int holder = 0; holder <= holders; holder++) {
      size_t end = blocks[first_shard_of(holder, holders, planned->ranks)];
      cuts[holder] = range_in_blocks(param, blocks[0], end).end * sizeof(float);
    }
    TRY(comm_allgather_ragged(holders_comm(optimizer), values, cuts));
  }
  return HALAY_OK;
}
