#include "runtime/step/matrices/phase.h"

#include "runtime/sharding/state.h"
#include "runtime/step/matrices/workspace.h"

typedef enum exchange_direction { GATHER, SCATTER } exchange_direction;

/* One exchange serves the nth matrix of every rank. A matrix may lie in several buckets, and the
 * exchange moves only the part in the nth of them. What a rank holds of that part is contiguous, so
 * nothing needs packing. */
typedef struct matrix_exchange {
  halay_optimizer *optimizer;
  const algorithm_descriptor *algorithm;
  size_t nth_matrix, nth_bucket;
} matrix_exchange;

/* NULL if the rank has no such matrix, or if this phase does not update it. */
static const halay_param *matrix_of(const matrix_exchange *self, int rank) {
  const workspace *work = &self->optimizer->work;
  size_t index = work->matrices->cuts[rank] + self->nth_matrix;
  if (index >= work->matrices->cuts[rank + 1]) return NULL;
  const halay_param *param = trained_at(self->optimizer, work->matrices->matrices[index].tensor);
  return work->is_active[param->tensor] && algorithm_of(param) == self->algorithm ? param : NULL;
}

/* The part of the rank's matrix that `holder` holds. It is empty if there is none. */
static state_piece piece_of(const matrix_exchange *self, int rank, int holder) {
  const halay_param *param = matrix_of(self, rank);
  return param ? state_piece_in_bucket(param, self->nth_bucket, holder) : (state_piece){0};
}

/* What this rank would send to `peer` and receive from it, to gather both their matrices. */
static sendrecv gather_sendrecv(const matrix_exchange *self, int peer) {
  const halay_optimizer *optimizer = self->optimizer;
  int me = optimizer->context->topology->rank;
  sendrecv result = {0};
  state_piece sent = piece_of(self, peer, me);
  if (sent.start < sent.end) {
    const kernel_tensor *tensor = &optimizer->layout.plan.tensors[matrix_of(self, peer)->tensor];
    result.from =
        tensor->scratch ? tensor->scratch + sent.stored : (float *)tensor->grad + sent.start;
    result.from_bytes = (sent.end - sent.start) * sizeof(float);
  }
  state_piece received = piece_of(self, me, peer);
  if (received.start < received.end) {
    result.to = (float *)optimizer->work.matrices->values[self->nth_matrix] + received.start;
    result.to_bytes = (received.end - received.start) * sizeof(float);
  }
  return result;
}

/* A gather takes the pieces from one copy of the state, but the result goes to every copy. */
static halay_status exchange_pieces(const matrix_exchange *self, exchange_direction direction) {
  halay_optimizer *optimizer = self->optimizer;
  const comm_topology *topology = optimizer->context->topology;
  sendrecv *sendrecvs = optimizer->work.sendrecvs;
  for (int peer = 0; peer < topology->size; peer++) {
    sendrecv one = gather_sendrecv(self, peer);
    if (direction == SCATTER)
      one = (sendrecv){one.to, one.to_bytes, (void *)one.from, one.from_bytes};
    bool is_used =
        direction == SCATTER || holds_same_copy(optimizer->layout.holders, topology, peer);
    sendrecvs[peer] = is_used ? one : (sendrecv){0};
  }
  matrix_backend *device = optimizer->work.matrices->backend;
  const sendrecv *own = &sendrecvs[topology->rank];
  reduce_spec copy = plain_copy(HALAY_F32);
  TRY(device->convert(device, &copy, (segment){own->from, own->to, own->to_bytes / sizeof(float)},
                      optimizer->stream));
  return topology->size > 1 ? optimizer->executor->exchange(optimizer, sendrecvs) : HALAY_OK;
}

static bool has_part_to_move(const matrix_exchange *self) {
  for (int rank = 0; rank < self->optimizer->context->topology->size; rank++) {
    const halay_param *param = matrix_of(self, rank);
    if (param && self->nth_bucket < state_bucket_count(param)) return true;
  }
  return false;
}

static halay_status exchange_all(matrix_exchange self, exchange_direction direction) {
  for (; self.nth_matrix < self.optimizer->work.matrices->most_on_a_rank; self.nth_matrix++)
    for (self.nth_bucket = 0; has_part_to_move(&self); self.nth_bucket++)
      TRY(exchange_pieces(&self, direction));
  return HALAY_OK;
}

static halay_status orthogonalize_own(matrix_exchange self) {
  const matrix_workspace *work = self.optimizer->work.matrices;
  size_t count = 0;
  for (; self.nth_matrix < work->most_on_a_rank; self.nth_matrix++) {
    const halay_param *param = matrix_of(&self, self.optimizer->context->topology->rank);
    if (param) work->active[count++] = whole_matrix_for(param, work->values[self.nth_matrix]);
  }
  return work->backend->orthogonalize(work->backend, work->active, count, work->scratch,
                                      self.optimizer->stream);
}

/* cuBLAS may wait for the GPU to load a kernel that the commit did not need. That cannot deadlock,
 * because each rank queues all of its gathers before its first product. */
halay_status matrix_phase_run(halay_optimizer *optimizer, const algorithm_descriptor *algorithm) {
  if (!optimizer->work.matrices) return HALAY_OK;
  matrix_exchange start = {optimizer, algorithm, 0, 0};
  TRY(exchange_all(start, GATHER));
  TRY(orthogonalize_own(start));
  return exchange_all(start, SCATTER);
}
