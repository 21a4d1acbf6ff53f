/* halay_optimizer_broadcast, which gives every rank the root's weights, state and settings. */
#include "collectives/transport/gpu/transport.h"
#include "core/util.h"
#include "runtime/describe.h"
#include "runtime/memory.h"
#include "runtime/model/groups.h"
#include "runtime/model/params.h"
#include "runtime/sharding/state.h"
#include "runtime/step/clip_result.h"

#include <stdlib.h>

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
  float *incoming;           /* room for the longest slot that travels as a whole tensor */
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
  self->summaries = calloc(optimizer->model.trained.count + 1, sizeof *self->summaries);
  if (!self->summaries) return OUT_OF_MEMORY("a broadcast");
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    self->summaries[i].update_count = param->updates.count;
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      self->summaries[i].is_written[slot] = param->layout.written_state[slot] != NULL;
  }
  return HALAY_OK;
}

/* Sharded state has one copy, and state that no step has touched is the same everywhere. */
static bool may_state_differ(const halay_optimizer *optimizer) {
  return has_state_copies(optimizer) && optimizer->steps.applied > 0;
}

/* Hosts may divide their copies differently, so each gathers a tensor's whole state, and the root
 * broadcasts its own. */
static bool gathers_slot(const halay_param *param, size_t slot) {
  const halay_optimizer *optimizer = param->optimizer;
  return optimizer->layout.holders.shards_within_host && may_state_differ(optimizer) &&
         slot_name(param, slot);
}

static halay_status send_summaries(broadcast *self) {
  size_t count = self->optimizer->model.trained.count;
  TRY(comm_broadcast(self->comm, self->summaries, count * sizeof *self->summaries, self->root));
  size_t longest = 1;
  for (size_t i = 0; i < count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (self->summaries[i].is_written[slot] ? !self->is_root
                                              : gathers_slot(trained_at(self->optimizer, i), slot))
        longest = max_size(longest, trained_at(self->optimizer, i)->length);
  self->incoming = malloc(longest * sizeof(float));
  return share_status(self->comm, self->incoming ? HALAY_OK : OUT_OF_MEMORY("a broadcast"));
}

static halay_status flush_spans(broadcast *self, gpu_transport *transport) {
  size_t count = self->span_count;
  self->span_count = 0;
  return transport->broadcast(transport, self->spans, count, self->root);
}

/* Between GPUs, up to MAX_SPANS buffers go in one NCCL group. */
static halay_status send_memory(broadcast *self, void *memory, size_t bytes) {
  const gpu_context *gpu = self->optimizer->context->gpu;
  if (!gpu) return comm_broadcast(self->comm, memory, bytes, self->root);
  if (!gpu->transport || bytes == 0) return HALAY_OK;
  self->spans[self->span_count++] = (span){memory, bytes};
  return self->span_count == MAX_SPANS ? flush_spans(self, gpu->transport) : HALAY_OK;
}

static halay_status send_tensors(broadcast *self) {
  halay_optimizer *optimizer = self->optimizer;
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    const section *part = section_at(optimizer, i);
    if (!part->is_adopted) TRY(send_memory(self, part->memory.memory, part->grad_offset));
    if (!may_state_differ(optimizer) || optimizer->layout.holders.shards_within_host) continue;
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (part->state[slot]) TRY(send_memory(self, part->state[slot], part->state_bytes));
  }
  for (size_t i = 0; i < optimizer->model.params.count; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    if (param->kind != PARAM_OWNED) TRY(send_memory(self, param->data, param_bytes(param)));
  }
  return HALAY_OK;
}

static halay_status send_tensor_state(const broadcast *self, halay_param *param) {
  const tensor_summary *summary = &self->summaries[param->tensor];
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
    bool is_written = summary->is_written[slot];
    if (!is_written && !gathers_slot(param, slot)) continue;
    float *values =
        is_written && self->is_root ? param->layout.written_state[slot] : self->incoming;
    if (!is_written) TRY(state_gather(param, slot, values));
    TRY(comm_broadcast(self->comm, values, param->length * sizeof(float), self->root));
    TRY(state_install(param, slot, values));
  }
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) state_drop_written(param, slot);
  set_update_count(param, summary->update_count);
  return HALAY_OK;
}

static halay_status send_everything(broadcast *self) {
  halay_optimizer *optimizer = self->optimizer;
  TRY(send_summaries(self));
  gpu_context *gpu = optimizer->context->gpu;
  bool has_transport = gpu && gpu->transport;
  TRY(memory_await_weights(optimizer));
  if (has_transport) TRY(gpu_order(gpu, gpu->transport->stream, optimizer->stream));
  TRY(send_tensors(self));
  if (has_transport && self->span_count > 0) TRY(flush_spans(self, gpu->transport));
  if (has_transport) TRY(gpu_order(gpu, optimizer->stream, gpu->transport->stream));
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    TRY(send_tensor_state(self, trained_at(optimizer, i)));
  TRY(groups_broadcast(optimizer, self->root, true));
  TRY(comm_broadcast(self->comm, &optimizer->scaler, sizeof optimizer->scaler, self->root));
  return state_refresh_masters(optimizer);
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
