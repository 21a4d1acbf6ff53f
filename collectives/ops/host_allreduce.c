/* Chunks pass through a transport's staging, several at a time. Each rank reduces one shard of
 * each, reading its own part where it lies and writing the result straight to its output. So every
 * byte leaves the cache once on the way in and once on the way out. */
#include "collectives/ops/host_allreduce.h"

#include "collectives/transport/host/pipeline.h"
#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/reduce.h"

/* A rank's shard of a chunk is small enough that the chunk is still in cache for its allgather. */
#define SHARD_BYTES (128 * KIB)

typedef struct host_allreduce {
  host_pipeline base;
  const fusion *tensors;
  op_resources *ops;
  host_transport *transport;
  reduce_spec combining, reducing_rest; /* within each host, and then across the hosts */
  size_t chunk_length, packed_length;
  size_t firsts[MAX_IN_FLIGHT]; /* the first element of each chunk in flight */
  cursor packing, reducing, unpacking;
} host_allreduce;

/* For the rank after the last, this is the chunk's end. */
static size_t shard_start(const host_allreduce *self, const transfer *chunk, int rank) {
  return self->firsts[chunk->buffer_index] +
         chunk->reduce_scatter.starts[rank] / self->tensors->wire_width;
}

static halay_status reduce_locally(const transfer *bucket, int owner, const void *const *copies,
                                   int count, void *partial) {
  const host_allreduce *self = bucket->user;
  cpu_reduce(&self->combining,
             &(reduce_args){copies, &partial, count, 1,
                            shard_bytes(&bucket->reduce_scatter, owner) / bucket->width});
  return HALAY_OK;
}

static halay_status pack(host_pipeline *base, transfer *chunk, host_transport **transport) {
  host_allreduce *self = (host_allreduce *)base;
  size_t first = self->firsts[chunk->buffer_index] = self->packed_length;
  size_t length = min_size(self->chunk_length, self->tensors->length - first);
  if (length == 0) return HALAY_OK;
  *transport = self->transport;
  self->packed_length += length;

  size_t ranks = (size_t)self->ops->ranks;
  size_t bytes = length * self->tensors->wire_width;
  size_t *cuts = self->ops->cuts + (size_t)chunk->buffer_index * (ranks + 1);
  const double *shares = base->comm->topology.shares;
  for (size_t rank = 0; rank <= ranks; rank++)
    cuts[rank] =
        min_size(round_up((size_t)(shares[rank] * (double)bytes), DEVICE_ALIGNMENT), bytes);
  chunk->reduce_scatter = chunk->allgather =
      (shard_map){&self->transport->staging,
                  (size_t)chunk->buffer_index * self->transport->staging_bytes, cuts, cuts + 1};
  chunk->staged = true;
  chunk->reduce_locally = reduce_locally;
  chunk->width = self->tensors->wire_width;
  chunk->partial_width = dtype_bytes(self->combining.to);

  int me = self->ops->rank;
  TRY(fusion_pack(self->tensors, &self->packing, first,
                  shard_start(self, chunk, me + self->transport->reduces_locally),
                  shard_in(&chunk->reduce_scatter, 0)));
  return fusion_pack(self->tensors, &self->packing, shard_start(self, chunk, me + 1),
                     first + length, shard_in(&chunk->reduce_scatter, me + 1));
}

/* `offset` is the piece's position in the shard. A piece goes through staging only if its type must
 * be converted. */
static void reduce_piece(const host_allreduce *self, segment piece, char *own_shard,
                         size_t offset) {
  const fusion *tensors = self->tensors;
  const shard_pointers *shard = &self->ops->pointers;
  const shard_pointers *shifted = &self->ops->shifted;
  bool is_direct = piece.from && tensors->packing.from == tensors->packing.to;
  char *own = own_shard + offset;
  if (!is_direct) cpu_convert(&tensors->packing, &(segment){piece.from, own, piece.length}, 1);
  for (int i = 0; i < shard->source_count; i++)
    shifted->sources[i] = shard->sources[i] ? (const char *)shard->sources[i] + offset : own;
  if (is_direct) shifted->sources[self->ops->rank] = piece.from;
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

static halay_status compute(host_pipeline *base, const transfer *chunk) {
  host_allreduce *self = (host_allreduce *)base;
  int me = self->ops->rank;
  size_t start = shard_start(self, chunk, me);
  size_t end = shard_start(self, chunk, me + 1);
  /* The hosts' partial sums are not cut by tensor, so their result goes through staging. */
  if (self->transport->reduces_locally) {
    cpu_reduce(&self->reducing_rest,
               &(reduce_args){base->pointers->sources, base->pointers->destinations,
                              base->pointers->source_count, 1, end - start});
    return fusion_unpack(self->tensors, &self->reducing, start, end,
                         shard_in(&chunk->allgather, me));
  }
  for (size_t first = start; first < end;) {
    segment piece = fusion_piece(self->tensors, &self->reducing, first, end);
    reduce_piece(self, piece, shard_in(&chunk->reduce_scatter, me),
                 (first - start) * self->tensors->wire_width);
    first += piece.length;
  }
  return HALAY_OK;
}

static halay_status unpack(host_pipeline *base, const transfer *chunk) {
  host_allreduce *self = (host_allreduce *)base;
  int me = self->ops->rank;
  TRY(fusion_unpack(self->tensors, &self->unpacking, shard_start(self, chunk, 0),
                    shard_start(self, chunk, me), shard_in(&chunk->allgather, 0)));
  return fusion_unpack(self->tensors, &self->unpacking, shard_start(self, chunk, me + 1),
                       shard_start(self, chunk, self->ops->ranks),
                       shard_in(&chunk->allgather, me + 1));
}

/* A host's partial result must lose nothing that the whole would keep, unless the caller has chosen
 * to compress. Even then it must not overflow, so a float16 sum is scaled by a power of two. */
static void split_reduction(host_allreduce *self) {
  const fusion *tensors = self->tensors;
  reduce_spec *first = &self->combining;
  reduce_spec *rest = &self->reducing_rest;
  *first = *rest = tensors->reducing;
  first->divisor = 1;
  first->postscale = rest->prescale = 1;
  bool is_compressed = tensors->packing.from != tensors->packing.to;
  bool is_scaled = tensors->reducing.divisor != 1 || first->prescale != 1 || rest->postscale != 1;
  bool adds = first->reduction <= HALAY_AVERAGE;
  if (compute_type_of(first) == COMPUTE_IN_INTEGER && is_scaled)
    first->to = is_signed(first->from) ? HALAY_I64 : HALAY_U64;
  bool only_picks = !adds && first->reduction != HALAY_PRODUCT && !is_scaled;
  if (compute_type_of(first) == COMPUTE_IN_FLOAT && !is_compressed && !only_picks)
    first->to = HALAY_F32;
  if (is_compressed && adds && first->from == HALAY_F16) {
    const comm_topology *topology = &self->ops->comm->topology;
    for (int host = 0; host < topology->host_count; host++)
      while (rest->prescale < host_size(topology, host)) rest->prescale *= 2;
    first->postscale = 1 / rest->prescale;
  }
  rest->from = first->to;
}

halay_status allreduce_on_host(const fusion *tensors) {
  op_resources *ops = tensors->ops;
  host_transport *transport = ops->host_transport;
  size_t chunk_bytes = transport->staging_bytes;
  if (transport->is_direct) chunk_bytes = min_size(chunk_bytes, (size_t)ops->ranks * SHARD_BYTES);
  host_allreduce self = {
      .base = {ops->comm, &ops->pointers, .opens_first = false, pack, compute, unpack},
      .tensors = tensors,
      .ops = ops,
      .transport = transport};
  if (transport->reduces_locally) split_reduction(&self);
  self.chunk_length = chunk_bytes / (transport->reduces_locally ? dtype_bytes(self.combining.to)
                                                                : tensors->wire_width);
  return host_pipeline_run(&self.base);
}
