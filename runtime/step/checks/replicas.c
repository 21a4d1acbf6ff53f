#include "runtime/step/checks/replicas.h"

#include "collectives/transport/gpu/transport.h"
#include "core/containers/hash.h"
#include "core/util.h"
#include "runtime/describe.h"
#include "runtime/memory.h"
#include "runtime/sharding/state.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/launch.h"

#include <inttypes.h>
#include <stdlib.h>

static void describe_replica(const void *argument, mismatch_details *out) {
  const halay_optimizer *optimizer = argument;
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    details_add(out, "weights of '%s' with hash %016" PRIx64, param->name,
                memory_hash(optimizer, param->data, param_bytes(param)));
    details_add(out, "%" PRId64 " update(s) of '%s'", param->update_count, param->name);
    state_describe_written(param, out);
  }
}

halay_status replicas_compare_all(halay_optimizer *optimizer) {
  TRY(schedule_await_all(optimizer));
  return optimizer_check_call(
      optimizer,
      (call_check){.call = this_thread()->call,
                   .describe = describe_replica,
                   .argument = optimizer,
                   .advice = "call halay_optimizer_broadcast, or add the broadcast callback"});
}

void replicas_mark_all(halay_optimizer *optimizer, bool is_written) {
  for (size_t i = 0; !is_written && i < optimizer->trained.count; i++)
    trained_at(optimizer, i)->is_written = false;
  optimizer->needs_replica_check = optimizer->is_all_written = is_written;
}

/* The device sums the written weights, a run of neighbouring tensors at a time. */
static halay_status checksum_written_weights(halay_optimizer *optimizer, uint32_t *checksum) {
  const plan *planned = &optimizer->work.plan;
  uint32_t *on_device = &device_tables(optimizer)->scalars->checksum;
  TRY(schedule_await_all(optimizer));
  TRY(device_of(optimizer)->zero(device_of(optimizer), on_device, sizeof *on_device,
                                 optimizer->stream));
  size_t first = 0;
  size_t end = 0;
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    if (!optimizer->is_all_written && !trained_at(optimizer, i)->is_written) continue;
    if (planned->tensors[i].first_block != end) {
      TRY(launch_across_types(optimizer, KERNEL_CHECKSUM, first, end, optimizer->stream));
      first = end = planned->tensors[i].first_block;
    }
    end += planned->tensors[i].block_count;
  }
  TRY(launch_across_types(optimizer, KERNEL_CHECKSUM, first, end, optimizer->stream));
  return memory_read(optimizer, checksum, on_device, sizeof *checksum);
}

static halay_status checksum_written(halay_optimizer *optimizer, uint32_t *checksum) {
  TRY(checksum_written_weights(optimizer, checksum));
  uint64_t hash = *checksum;
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    hash = hash_bytes(&param->update_count, sizeof param->update_count, hash);
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (param->written_state[slot])
        hash = hash_bytes(param->written_state[slot], param->length * sizeof(float), hash + slot);
  }
  *checksum = (uint32_t)hash;
  return HALAY_OK;
}

halay_status replicas_check(halay_optimizer *optimizer) {
  if (optimizer->context->topology->size > 1) {
    uint32_t checksum = 0;
    TRY(checksum_written(optimizer, &checksum));
    TRY(optimizer_check_call(optimizer,
                             (call_check){.call = this_thread()->call, .checksum = checksum}));
    /* Checksums also differ if ranks hold the same weights but marked different tensors. */
    if (!call_checksums_match(optimizer->context->comm)) TRY(replicas_compare_all(optimizer));
  }
  for (size_t i = 0; i < optimizer->trained.count; i++)
    TRY(state_accept_written(trained_at(optimizer, i)));
  replicas_mark_all(optimizer, false);
  return state_follow_weights(optimizer);
}

halay_status replicas_probe_weights(halay_optimizer *optimizer) {
  TRY(schedule_await_all(optimizer));
  return launch_on_held(optimizer, KERNEL_PROBE_WEIGHTS, optimizer->stream);
}

/* ---- Broadcast. */

typedef struct tensor_summary {
  int64_t update_count;
  bool is_written[STATE_SLOTS];
} tensor_summary;

typedef struct broadcast {
  halay_optimizer *optimizer;
  communicator *comm;
  int root;
  bool is_root;
  tensor_summary *summaries; /* the root's, one for each parameter */
  float *incoming;           /* room for the longest slot that the root has written */
  span spans[MAX_SPANS];
  size_t span_count;
} broadcast;

static void describe_broadcast(const void *argument, mismatch_details *out) {
  const broadcast *self = argument;
  details_add(out, "root %d", self->root);
  describe_model(self->optimizer, out);
}

static halay_status prepare(broadcast *self) {
  halay_optimizer *optimizer = self->optimizer;
  TRY(context_check_root(optimizer->context, self->root));
  TRY(optimizer_check_ready(optimizer, "halay_optimizer_broadcast"));
  TRY(clip_result_await(optimizer));
  self->summaries = calloc(optimizer->trained.count + 1, sizeof *self->summaries);
  if (!self->summaries) return OUT_OF_MEMORY("a broadcast");
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    self->summaries[i].update_count = param->update_count;
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      self->summaries[i].is_written[slot] = param->written_state[slot] != NULL;
  }
  return HALAY_OK;
}

static halay_status send_summaries(broadcast *self) {
  size_t count = self->optimizer->trained.count;
  TRY(comm_broadcast(self->comm, self->summaries, count * sizeof *self->summaries, self->root));
  size_t longest = 1;
  for (size_t i = 0; i < count && !self->is_root; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (self->summaries[i].is_written[slot])
        longest = max_size(longest, trained_at(self->optimizer, i)->length);
  self->incoming = malloc(longest * sizeof(float));
  return share_status(self->comm, self->incoming ? HALAY_OK : OUT_OF_MEMORY("a broadcast"));
}

static halay_status flush_spans(broadcast *self, gpu_transport *transport) {
  size_t count = self->span_count;
  self->span_count = 0;
  return transport->broadcast(transport, self->spans, count, self->root);
}

/* Between GPUs, many go in one call. */
static halay_status send_memory(broadcast *self, void *memory, size_t bytes) {
  const gpu_context *gpu = self->optimizer->context->gpu;
  if (!gpu) return comm_broadcast(self->comm, memory, bytes, self->root);
  if (!gpu->transport || bytes == 0) return HALAY_OK;
  self->spans[self->span_count++] = (span){memory, bytes};
  return self->span_count == MAX_SPANS ? flush_spans(self, gpu->transport) : HALAY_OK;
}

static halay_status send_tensors(broadcast *self) {
  halay_optimizer *optimizer = self->optimizer;
  for (size_t i = 0; i < optimizer->sections.count; i++) {
    const section *part = section_at(optimizer, i);
    if (!part->is_adopted) TRY(send_memory(self, part->memory.memory, part->grad_offset));
    /* Sharded state has one copy, and state that no step has touched is the same everywhere. */
    if (!optimizer->replicated || optimizer->steps == 0) continue;
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (part->state[slot]) TRY(send_memory(self, part->state[slot], part->state_bytes));
  }
  for (size_t i = 0; i < optimizer->params.count; i++) {
    const halay_param *param = optimizer->params.items[i];
    if (param->kind != PARAM_OWNED) TRY(send_memory(self, param->data, param_bytes(param)));
  }
  return HALAY_OK;
}

static halay_status send_written_state(const broadcast *self, halay_param *param) {
  const tensor_summary *summary = &self->summaries[param->tensor];
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
    if (!summary->is_written[slot]) continue;
    float *values = self->is_root ? param->written_state[slot] : self->incoming;
    TRY(comm_broadcast(self->comm, values, param->length * sizeof(float), self->root));
    TRY(state_install(param, slot, values));
  }
  state_drop_written(param);
  param->update_count = summary->update_count;
  return HALAY_OK;
}

static halay_status send_everything(broadcast *self) {
  halay_optimizer *optimizer = self->optimizer;
  TRY(send_summaries(self));
  gpu_context *gpu = optimizer->context->gpu;
  bool has_transport = gpu && gpu->transport;
  TRY(schedule_await_all(optimizer));
  if (has_transport) TRY(gpu_order(gpu, gpu->transport->stream, optimizer->stream));
  TRY(send_tensors(self));
  if (has_transport && self->span_count > 0) TRY(flush_spans(self, gpu->transport));
  if (has_transport) TRY(gpu_order(gpu, optimizer->stream, gpu->transport->stream));
  for (size_t i = 0; i < optimizer->trained.count; i++)
    TRY(send_written_state(self, trained_at(optimizer, i)));
  for (size_t i = 0; i < optimizer->groups.count; i++)
    TRY(comm_broadcast(self->comm, &group_at(optimizer, i)->values, sizeof(group_values),
                       self->root));
  TRY(comm_broadcast(self->comm, &optimizer->loss_scale, sizeof optimizer->loss_scale, self->root));
  TRY(comm_broadcast(self->comm, &optimizer->skips_at_floor, sizeof(int64_t), self->root));
  return state_follow_weights(optimizer);
}

static halay_status broadcast_from(halay_optimizer *optimizer, int root) {
  halay_context *context = optimizer->context;
  broadcast self = {.optimizer = optimizer,
                    .comm = context->comm,
                    .root = root,
                    .is_root = context->topology->rank == root};
  halay_status status = prepare(&self);
  status = optimizer_check_call(optimizer, (call_check){.call = "halay_optimizer_broadcast",
                                                        .status = status,
                                                        .describe = describe_broadcast,
                                                        .argument = &self});
  if (status == HALAY_OK) status = send_everything(&self);
  comm_free_buffer(self.comm, self.summaries);
  comm_free_buffer(self.comm, self.incoming);
  return status;
}

halay_status halay_optimizer_broadcast(halay_optimizer *optimizer, int root) {
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context, broadcast_from(optimizer, root));
}
