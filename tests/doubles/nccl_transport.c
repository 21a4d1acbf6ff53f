#include "tests/doubles/nccl_transport.h"

#include "kernels/cpu/float16.h"

#include <string.h>

const char *const call_names[] = {"ncclBroadcast",     "ncclAllGather", "ncclAllReduce",
                                  "ncclReduceScatter", "ncclSend",      "ncclRecv"};

typedef struct endpoint {
  shared_segment *shared;
  int rank, ranks;
} endpoint;

static void post_sends(const endpoint *self, const group *calls) {
  group *posted = &self->shared->rank_states[self->rank].current;
  size_t offset = 0;
  *posted = *calls;
  for (call *one = posted->calls; one < posted->calls + posted->count; one++) {
    if (offset + one->from_bytes > sizeof self->shared->send_buffers[0])
      violation("a group is too large for the test");
    if (one->from_bytes > 0)
      memcpy(self->shared->send_buffers[self->rank] + offset, one->from, one->from_bytes);
    note_access(one->from, one->from_bytes, false);
    one->send_offset = offset;
    offset += one->from_bytes;
  }
}

static bool is_collective(const call *one) { return one->kind != SEND && one->kind != RECEIVE; }

/* Calls are matched in order within a queue. All collectives share one queue, and the sends to each
 * peer and the receives from it have one each. */
static bool share_a_queue(const call *a, const call *b) {
  return is_collective(a) ? is_collective(b) : a->kind == b->kind && a->peer == b->peer;
}

/* Returns the send data of the call on `peer` that matches `mine`. */
static const char *matching_data(const endpoint *self, const call *mine, int peer) {
  const group *theirs = &self->shared->rank_states[peer].current;
  call wanted = *mine;
  if (!is_collective(mine)) {
    wanted.kind = mine->kind == SEND ? RECEIVE : SEND;
    wanted.peer = self->rank;
  }
  int earlier = 0;
  for (const call *one = self->shared->rank_states[self->rank].current.calls; one < mine; one++)
    earlier += share_a_queue(one, mine);
  const call *found = theirs->calls;
  for (const call *one = theirs->calls; one < theirs->calls + theirs->count; one++)
    if (share_a_queue(one, &wanted) && earlier-- == 0) found = one;
  if (earlier >= 0 || found->kind != wanted.kind || found->bytes != wanted.bytes ||
      found->type != wanted.type || found->peer != wanted.peer)
    violation("the ranks' NCCL calls differ: rank %d has %s of %zu bytes, and rank %d %s of %zu",
              self->rank, call_names[mine->kind], mine->bytes, peer, call_names[found->kind],
              found->bytes);
  return self->shared->send_buffers[peer] + found->send_offset;
}

size_t nccl_type_bytes(ncclDataType_t type) {
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  return type == ncclFloat32 ? 4 : type == ncclUint8;
}

static float load(const char *from, ncclDataType_t type) {
  if (type == ncclFloat32) return *(const float *)from;
  return (type == ncclFloat16 ? from_f16 : from_bf16)(*(const uint16_t *)from);
}

static void store(char *to, ncclDataType_t type, float value) {
  if (type == ncclFloat32)
    *(float *)to = value;
  else
    *(uint16_t *)to = (type == ncclFloat16 ? to_f16 : to_bf16)(value);
}

/* Sums around a ring, starting at a rank that depends on the element's position. That order differs
 * from Halay's own on purpose. As in NCCL, each hop rounds to the data type. */
static void ring_sum(const endpoint *self, const call *mine, const char *const *data) {
  size_t start = mine->kind == REDUCE_SCATTER ? (size_t)self->rank * mine->bytes : 0;
  size_t width = nccl_type_bytes(mine->type);
  for (size_t at = 0; at < mine->bytes; at += width)
    for (size_t hop = 0; hop < (size_t)self->ranks; hop++) {
      const char *peers = data[((start + at) / 1024 + hop) % (size_t)self->ranks];
      float term = load(peers + start + at, mine->type);
      store(mine->to + at, mine->type, hop == 0 ? term : load(mine->to + at, mine->type) + term);
    }
}

static void complete(const endpoint *self, const call *mine) {
  const char *data[MAX_RANKS] = {0};
  note_access(mine->to, mine->to_bytes, true);
  for (int peer = 0; peer < self->ranks; peer++) {
    if (!is_collective(mine) && peer != mine->peer) continue;
    data[peer] = matching_data(self, mine, peer);
    if (mine->kind == ALLGATHER)
      memcpy(mine->to + (size_t)peer * mine->bytes, data[peer], mine->bytes);
    if ((mine->kind == BROADCAST || mine->kind == RECEIVE) && peer == mine->peer && mine->bytes > 0)
      memcpy(mine->to, data[peer], mine->bytes);
  }
  if (mine->kind == ALLREDUCE || mine->kind == REDUCE_SCATTER) ring_sum(self, mine, data);
}

bool run_group_calls(shared_segment *shared, int rank, int ranks, const group *calls) {
  const endpoint self = {shared, rank, ranks};
  rank_state *mine = &shared->rank_states[rank];
  if (mine->begun < calls->number) {
    for (int peer = 0; peer < ranks; peer++)
      if (shared->rank_states[peer].ended < calls->number - 1) return false;
    open_gpu_memory();
    post_sends(&self, calls);
    mine->begun = calls->number;
  }
  for (int peer = 0; peer < ranks; peer++)
    if (shared->rank_states[peer].begun < calls->number) return false;
  open_gpu_memory();
  for (int i = 0; i < calls->count; i++) complete(&self, &mine->current.calls[i]);
  mine->ended = calls->number;
  return true;
}

void abort_group_calls(int rank, const group *calls) {
  open_gpu_memory();
  for (const call *one = calls->calls; one < calls->calls + calls->count; one++)
    for (size_t at = 0; at < one->to_bytes; at += one->bytes)
      if (one->kind != ALLGATHER || at != (size_t)rank * one->bytes)
        memset(one->to + at, 0x3f, one->bytes);
}
