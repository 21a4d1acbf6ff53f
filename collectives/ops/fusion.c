#include "collectives/ops/fusion.h"

#include "collectives/transport/gpu/fixed_order_sum.h"
#include "core/device/dtype.h"
#include "core/util.h"

enum { SEGMENTS_AT_ONCE = 128 };

segment fusion_piece(const fusion *self, cursor *at, size_t first, size_t end) {
  while (at->start + self->tensors[at->tensor].length <= first)
    at->start += fusion_padded(self, self->tensors[at->tensor++].length);
  const segment *tensor = &self->tensors[at->tensor];
  size_t skipped = (first - at->start) * dtype_bytes(self->packing.from);
  return (segment){tensor->from ? (const char *)tensor->from + skipped : NULL,
                   tensor->to ? (char *)tensor->to + skipped : NULL,
                   min_size(at->start + tensor->length, end) - first};
}

static halay_status convert_range(const fusion *self, const formula *how, cursor *at, size_t first,
                                  size_t end, void *packed) {
  char *wire = packed;
  segment pieces[SEGMENTS_AT_ONCE];
  size_t count = 0;
  while (first < end) {
    segment piece = fusion_piece(self, at, first, end);
    if (how == &self->packing)
      pieces[count++] = (segment){piece.from, wire, piece.length};
    else if (piece.to)
      pieces[count++] = (segment){wire, piece.to, piece.length};
    first += fusion_padded(self, piece.length);
    wire += fusion_padded(self, piece.length) * self->wire_width;
    if (count < SEGMENTS_AT_ONCE && first < end) continue;
    TRY(executor_convert(self->executor, how, pieces, count));
    count = 0;
  }
  return HALAY_OK;
}

halay_status fusion_pack(const fusion *self, cursor *at, size_t first, size_t end, char *wire) {
  return convert_range(self, &self->packing, at, first, end, wire);
}

halay_status fusion_unpack(const fusion *self, cursor *at, size_t first, size_t end,
                           const char *wire) {
  return convert_range(self, &self->unpacking, at, first, end, (char *)wire);
}

halay_status run_allreduce(op_executor *executor, const op_spec *spec, const segment *tensors,
                           size_t count, bool has_joined_ranks) {
  fusion self = {.executor = executor,
                 .tensors = tensors,
                 .has_no_joined_ranks = !has_joined_ranks,
                 .reducing = reduction_formula(spec, executor->ranks)};
  self.packing = self.unpacking = plain_copy(self.reducing.from);
  /* The scales are there to keep values in range, so they apply while the type is wide. */
  if (spec->compression != HALAY_COMPRESS_NONE) {
    halay_dtype wire = spec->compression == HALAY_COMPRESS_F16 ? HALAY_F16 : HALAY_BF16;
    self.packing.to = self.reducing.from = self.reducing.to = self.unpacking.from = wire;
    self.packing.prescale = spec->prescale;
    self.unpacking.postscale = spec->postscale;
    self.reducing.prescale = self.reducing.postscale = 1;
  }
  bool is_float_sum = lane_of(&self.reducing) == FLOAT_LANE && spec->reduction <= HALAY_AVERAGE;
  self.uses_nccl_sum =
      is_float_sum && executor->gpu_transport &&
      uses_nccl_sum(executor->gpu_transport, comm_topology_of(executor->comm), self.reducing.from);
  /* The link rounds a 16-bit sum at every hop, which only `compression` permits. */
  if (self.uses_nccl_sum && spec->compression == HALAY_COMPRESS_NONE)
    self.packing.to = self.reducing.from = self.reducing.to = self.unpacking.from = HALAY_F32;
  self.wire_width = dtype_bytes(self.reducing.from);
  self.alignment = executor->gpu_transport ? GPU_ACCESS_BYTES / self.wire_width : 1;
  for (size_t i = 0; i < count; i++) self.length += fusion_padded(&self, tensors[i].length);
  return executor->gpu_transport ? allreduce_on_gpu(&self) : allreduce_on_host(&self);
}
