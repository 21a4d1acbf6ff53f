#include "collectives/ops/fusion.h"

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

static halay_status convert_range(const fusion *self, const reduce_spec *how, cursor *at,
                                  size_t first, size_t end, void *packed) {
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
    TRY(op_convert(self->ops, how, pieces, count));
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
