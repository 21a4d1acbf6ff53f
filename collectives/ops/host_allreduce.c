/* Chunks pass through a transport's staging, several at a time. Each rank reduces one shard of
 * each, reading its own part where it lies and writing the result straight to its output. So every
 * byte leaves the cache once on the way in and once on the way out. */
#include "collectives/ops/fusion.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/elements.h"

/* For each rank: small enough that a chunk is still in cache when it comes back. */
#define SHARD_BYTES (128 * KIB)

typedef struct chunk {
  size_t first, length;
  transfer transfer;
} chunk;

/* Chunks change state in order, so three counts tell the state of each. */
typedef struct flow {
  const fusion *tensors;
  op_executor *executor;
  host_transport *transport;
  formula combining, reducing_rest; /* within a host, if the transport does that; and the rest */
  size_t chunk_length, chunk_count;
  size_t opened, closed, done;
  cursor packing, reducing, unpacking;
  chunk slots[TRANSFER_SLOTS];
} flow;

static char *staged(const flow *self, const chunk *one) {
  return self->transport->staging.memory + one->transfer.gather.offset;
}

static size_t shard_start(const flow *self, const chunk *one, int rank) {
  return one->first + one->transfer.gather.starts[rank] / self->tensors->wire_width;
}

static halay_status combine(const transfer *bucket, int owner, const void *const *copies, int count,
                            void *partial) {
  const flow *self = bucket->user;
  cpu_reduce(&self->combining, &(reduce_args){copies, &partial, count, 1,
                                              shard_bytes(&bucket->gather, owner) / bucket->width});
  return HALAY_OK;
}

static halay_status open_chunk(flow *self) {
  size_t ranks = (size_t)self->executor->ranks;
  size_t slot = self->opened % TRANSFER_SLOTS;
  size_t first = self->opened++ * self->chunk_length;
  size_t length = min_size(self->chunk_length, self->tensors->length - first);
  size_t bytes = length * self->tensors->wire_width;
  size_t *cuts = self->executor->cuts + slot * (ranks + 1);
  const double *shares = comm_topology_of(self->executor->comm)->shares;
  for (size_t rank = 0; rank <= ranks; rank++)
    cuts[rank] =
        min_size(round_up((size_t)(shares[rank] * (double)bytes), DEVICE_ALIGNMENT), bytes);
  place where = {&self->transport->staging, slot * self->transport->staging_bytes, cuts, cuts + 1};
  chunk *one = &self->slots[slot];
  *one = (chunk){first,
                 length,
                 {.gather = where,
                  .publish = where,
                  .staged = true,
                  .slot = (int)slot,
                  .combine = combine,
                  .user = self,
                  .width = self->tensors->wire_width,
                  .partial_width = dtype_bytes(self->combining.to)}};

  int me = self->executor->rank;
  TRY(fusion_pack(self->tensors, &self->packing, first,
                  shard_start(self, one, me + self->transport->combines), staged(self, one)));
  TRY(fusion_pack(self->tensors, &self->packing, shard_start(self, one, me + 1), first + length,
                  staged(self, one) + cuts[me + 1]));
  return self->transport->open(self->transport, &one->transfer);
}

/* `offset` is the piece's place in the shard. It goes through staging only if it must be converted.
 */
static void reduce_piece(const flow *self, segment piece, char *own_shard, size_t offset) {
  const fusion *tensors = self->tensors;
  const shard_pointers *shard = &self->executor->pointers;
  const shard_pointers *shifted = &self->executor->shifted;
  bool is_direct = piece.from && tensors->packing.from == tensors->packing.to;
  char *own = own_shard + offset;
  if (!is_direct) cpu_convert(&tensors->packing, &(segment){piece.from, own, piece.length}, 1);
  for (int i = 0; i < shard->source_count; i++)
    shifted->sources[i] = shard->sources[i] ? (const char *)shard->sources[i] + offset : own;
  if (is_direct) shifted->sources[self->executor->rank] = piece.from;
  int destinations = 1;
  shifted->destinations[0] = is_direct ? piece.to : own;
  for (int i = 0; i < shard->destination_count; i++)
    if (is_direct || shard->destinations[i] != own_shard)
      shifted->destinations[destinations++] = (char *)shard->destinations[i] + offset;
  cpu_reduce(&tensors->reducing, &(reduce_args){shifted->sources, shifted->destinations,
                                                shard->source_count, destinations, piece.length});
  if (!is_direct && piece.to)
    cpu_convert(&tensors->unpacking, &(segment){own, piece.to, piece.length}, 1);
}

/* The hosts' partial sums are not cut by tensor, so the result goes through staging. */
static halay_status reduce_partials(flow *self, const chunk *one, size_t start, size_t end) {
  const shard_pointers *shard = &self->executor->pointers;
  cpu_reduce(&self->reducing_rest, &(reduce_args){shard->sources, shard->destinations,
                                                  shard->source_count, 1, end - start});
  return fusion_unpack(self->tensors, &self->reducing, start, end,
                       shard_in(&one->transfer.publish, self->executor->rank));
}

static halay_status reduce_and_close(flow *self, chunk *one) {
  int me = self->executor->rank;
  shard_pointers *pointers = &self->executor->pointers;
  pointers->source_count = pointers->destination_count = 0;
  self->transport->locate(self->transport, &one->transfer, pointers);
  size_t start = shard_start(self, one, me);
  size_t end = shard_start(self, one, me + 1);
  if (self->transport->combines) TRY(reduce_partials(self, one, start, end));
  for (size_t first = start; first < end && !self->transport->combines;) {
    segment piece = fusion_piece(self->tensors, &self->reducing, first, end);
    reduce_piece(self, piece, staged(self, one) + one->transfer.gather.starts[me],
                 (first - start) * self->tensors->wire_width);
    first += piece.length;
  }
  self->closed++;
  return self->transport->close(self->transport, &one->transfer);
}

static halay_status unpack_chunk(flow *self, const chunk *one) {
  int me = self->executor->rank;
  self->done++;
  TRY(fusion_unpack(self->tensors, &self->unpacking, one->first, shard_start(self, one, me),
                    staged(self, one)));
  return fusion_unpack(self->tensors, &self->unpacking, shard_start(self, one, me + 1),
                       one->first + one->length,
                       staged(self, one) + one->transfer.gather.starts[me + 1]);
}

/* Makes one change of state, or sets `pending` to the rank that is awaited. The oldest chunk comes
 * first, so that few are in the cache at once. */
static halay_status advance(flow *self, int *pending) {
  if (self->done < self->closed) {
    chunk *one = &self->slots[self->done % TRANSFER_SLOTS];
    TRY(self->transport->test(self->transport, &one->transfer, pending));
    if (*pending < 0) return unpack_chunk(self, one);
  }
  if (self->closed < self->opened) {
    chunk *one = &self->slots[self->closed % TRANSFER_SLOTS];
    TRY(self->transport->test(self->transport, &one->transfer, pending));
    if (*pending < 0) return reduce_and_close(self, one);
  }
  if (self->opened == self->chunk_count || self->opened - self->done == TRANSFER_SLOTS)
    return HALAY_OK;
  *pending = -1;
  return open_chunk(self);
}

/* A host's partial result must lose nothing that the whole would keep, unless the caller has chosen
 * to compress. Even then it must not overflow, so a float16 sum travels divided by a power of two.
 */
static void split_formula(flow *self) {
  const fusion *tensors = self->tensors;
  formula *first = &self->combining;
  formula *rest = &self->reducing_rest;
  *first = *rest = tensors->reducing;
  first->divisor = 1;
  first->postscale = rest->prescale = 1;
  bool is_compressed = tensors->packing.from != tensors->packing.to;
  bool is_scaled = tensors->reducing.divisor != 1 || first->prescale != 1 || rest->postscale != 1;
  bool adds = first->reduction <= HALAY_AVERAGE;
  if (lane_of(first) == INTEGER_LANE && is_scaled)
    first->to = is_signed(first->from) ? HALAY_I64 : HALAY_U64;
  bool only_picks = !adds && first->reduction != HALAY_PRODUCT && !is_scaled;
  if (lane_of(first) == FLOAT_LANE && !is_compressed && !only_picks) first->to = HALAY_F32;
  if (is_compressed && adds && first->from == HALAY_F16) {
    const comm_topology *topology = comm_topology_of(self->executor->comm);
    for (int host = 0; host < topology->host_count; host++)
      while (rest->prescale < host_size(topology, host)) rest->prescale *= 2;
    first->postscale = 1 / rest->prescale;
  }
  rest->from = first->to;
}

halay_status allreduce_on_host(const fusion *self) {
  op_executor *executor = self->executor;
  size_t chunk_bytes = executor->host_transport->staging_bytes;
  if (executor->host_transport->is_direct)
    chunk_bytes = min_size(chunk_bytes, (size_t)executor->ranks * SHARD_BYTES);
  flow state = {.tensors = self, .executor = executor, .transport = executor->host_transport};
  if (executor->host_transport->combines) split_formula(&state);
  state.chunk_length =
      chunk_bytes /
      (executor->host_transport->combines ? dtype_bytes(state.combining.to) : self->wire_width);
  state.chunk_count = divide_up(self->length, state.chunk_length);
  for (wait_clock clock = {0}; state.done < state.chunk_count;) {
    int pending = -1;
    TRY(advance(&state, &pending));
    if (pending < 0)
      clock = (wait_clock){0};
    else
      TRY(comm_idle(executor->comm, &clock, pending));
  }
  return HALAY_OK;
}
