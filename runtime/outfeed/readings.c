#include "runtime/outfeed/readings.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/reduce.h"
#include "kernels/math/norms.h"
#include "runtime/memory.h"
#include "runtime/model/params.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/launch.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE_LENGTH = 1 << 18 };

/* `room` and `values` each hold `length` floats. */
static halay_status read_piece(const halay_param *param, int accumulators, size_t first,
                               size_t length, float *room, float *values) {
  const halay_optimizer *optimizer = param->optimizer;
  size_t width = dtype_bytes(param->dtype);
  reduce_spec widening = conversion(param->dtype, HALAY_F32, 1);
  if (has_grad(param))
    TRY(memory_read(optimizer, room, (char *)param->grad + first * width, length * width));
  cpu_convert(&widening, &(segment){has_grad(param) ? room : NULL, values, length}, 1);
  for (int index = accumulators; index-- > 0;) {
    const float *sums = section_at(optimizer, param->layout.section)->accumulators[index];
    TRY(memory_read(optimizer, room,
                    sums + optimizer->layout.plan.tensors[param->tensor].flat + first,
                    length * sizeof *room));
    for (size_t i = 0; i < length; i++) values[i] += room[i];
  }
  return HALAY_OK;
}

halay_status read_gradient(const halay_param *param, bool with_accumulated, float *values) {
  int accumulators =
      with_accumulated && param->batch.is_accumulated ? used_accumulators(param->optimizer) : 0;
  float *room = calloc(min_size(param->length + 1, PIECE_LENGTH), sizeof *room);
  halay_status status = room ? HALAY_OK : OUT_OF_MEMORY("an outfeed's record");
  for (size_t at = 0; at < param->length && status == HALAY_OK; at += PIECE_LENGTH)
    status = read_piece(param, accumulators, at, min_size(PIECE_LENGTH, param->length - at), room,
                        values + at);
  free(room);
  return status;
}

halay_status gradients_are_zero(const halay_optimizer *optimizer, bool *are_zero) {
  char *piece = malloc(PIECE_LENGTH);
  halay_status status = piece ? HALAY_OK : OUT_OF_MEMORY("an outfeed's record");
  *are_zero = true;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    for (size_t at = 0;
         has_grad(param) && at < param_bytes(param) && *are_zero && status == HALAY_OK;
         at += PIECE_LENGTH) {
      size_t bytes = min_size(PIECE_LENGTH, param_bytes(param) - at);
      status = memory_read(optimizer, piece, (char *)param->grad + at, bytes);
      *are_zero = status == HALAY_OK && piece[0] == 0 && memcmp(piece, piece + 1, bytes - 1) == 0;
    }
  }
  free(piece);
  return status;
}

halay_status gather_statistics(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  TRY(clip_result_await(optimizer));
  if (some_algorithm_has_trust_ratios(optimizer)) TRY(download_norms(optimizer));
  TRY(memory_read(optimizer, work->tables.statistics, optimizer->work.device.tables->statistics,
                  norm_count(&optimizer->layout.plan) * sizeof(kernel_statistics)));
  return allgather_block_table(optimizer, work->tables.statistics, sizeof(kernel_statistics));
}

void read_statistics(const halay_param *param, float values[STATISTICS]) {
  const halay_optimizer *optimizer = param->optimizer;
  const kernel_tables *tables = &optimizer->work.tables;
  const kernel_tensor *tensor = &tables->tensors[param->tensor];
  kernel_sums measured = {0, 0};
  kernel_sums norms = {0, 0};
  double non_finite = 0;
  for (size_t i = 0; i < tensor->block_count; i++) {
    uint32_t slot = tables->blocks[tensor->first_block + i].norm_index;
    add_sums(&measured, tables->statistics[slot].weights, tables->statistics[slot].gradient);
    add_sums(&norms, tables->norms[slot].weights, tables->norms[slot].direction);
    non_finite += tables->statistics[slot].non_finite;
  }
  kernel_coefficients unit_lr =
      tables->coefficients[tables->updates[param->tensor].coefficients_index];
  unit_lr.lr = 1;
  values[GRADIENT_NORM] = (float)sqrt(measured.direction);
  values[WEIGHT_NORM] = (float)sqrt(measured.weights);
  values[TRUST_RATIO] = has_trust_ratios(first_kernel(algorithm_of(param)))
                            ? adapt_lr(&unit_lr, norms.weights, norms.direction)
                            : 1;
  if (optimizer->steps.report.skipped) values[TRUST_RATIO] = NAN;
  values[NON_FINITE_COUNT] = (float)non_finite;
}
