#include "runtime/step/gpu/holders.h"

gpu_transport *holders_transport(const halay_optimizer *optimizer) {
  const halay_context *context = optimizer->context;
  if (optimizer->layout.holders.shards_within_host) return context->local.gpu_transport;
  /* A lone rank that has a transport makes the calls of its strategy, so one GPU can test them. */
  if (optimizer->layout.strategy == STRATEGY_REPLICATED) return NULL;
  return has_state_copies(optimizer) ? NULL : context->gpu->transport;
}

/* NCCL's allgather needs equal parts. On unequal hosts, each holder may have to broadcast its own.
 */
halay_status holders_allgather(const halay_optimizer *optimizer, const span *spans, size_t count) {
  gpu_transport *transport = holders_transport(optimizer);
  int holders = optimizer->layout.holders.count;
  int shards = optimizer->layout.plan.ranks;
  if (shards % holders == 0) return transport->allgather(transport, spans, count);
  for (int holder = 0; holder < holders; holder++) {
    size_t first = (size_t)first_shard_of(holder, holders, shards);
    size_t end = (size_t)first_shard_of(holder + 1, holders, shards);
    span parts[MAX_SPANS];
    for (size_t i = 0; i < count; i++) {
      size_t each = spans[i].bytes / (size_t)shards;
      parts[i] = (span){(char *)spans[i].memory + first * each, (end - first) * each};
    }
    TRY(transport->broadcast(transport, parts, count, holder));
  }
  return HALAY_OK;
}
