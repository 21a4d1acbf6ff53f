/* The kernel for operations on blocks. One warp takes a block, in rows of 128 elements. Element k
 * of lane l's vec4 goes to accumulator 4 * l + k, so a norm needs no shared memory or barrier. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/tables.cuh"
#include "kernels/cuda/vec4.cuh"
#include "kernels/math/checks.h"

static_assert(WARP_SIZE * VEC_WIDTH == NORM_ACCUMULATORS,
              "a warp's row covers each accumulator once");

/* A kernel is compiled for up to `max_sources` sources, all of `source_type`. With ANY_TYPE, it
 * reads at run time each source's type, and whether to take statistics.
 *
 * KERNEL_SUM_NORM stores the sum only with ANY_TYPE. A norm pass reads as little as two bytes an
 * element, so testing for stores in every row would make it compute-bound. */
enum { ANY_TYPE = -1 };

struct block_data {
  operand grad, weights;
  operand w, m, v, sum_or_u; /* float32 */
  operand sources[MAX_GPU_OPERANDS];
  uint64_t offset; /* in the sources and destinations */
  kernel_coefficients coefficients;
  float unscale, grad_scale, adapted_lr, first_overflow;
  bool has_master, refreshes, stores_sum, wants_statistics;
};

template <int max_sources> struct raw_row { raw_vec4 terms[max_sources], weights, w, m, v, u; };

struct row_values {
  vec4 sum, w, m, v, u;
};

struct norm_accumulators {
  vec4 weights, direction;
  vec4 stats_gradient, stats_weights, non_finite;
};

template <kernel_op op, int max_sources>
KERNEL_INLINE raw_row<max_sources> load_row(const cuda_args &args, const block_data &data,
                                            extent where) {
  raw_row<max_sources> row = {};
  if (optimizes(op) || data.wants_statistics) row.w = load(data.w, where);
  if (data.refreshes) row.weights = load_16_bit(data.weights, where);
  if (uses_m(op, &data.coefficients)) row.m = load(data.m, where);
  if (uses_v(op)) row.v = load(data.v, where);
  if (op == KERNEL_APPLY_DIRECTION) row.u = load(data.sum_or_u, where);
#pragma unroll
  for (int i = 0; i < max_sources; i++)
    if (reads_sources(op) && (i == 0 || i < args.common.source_count))
      row.terms[i] = load(data.sources[i], where);
  return row;
}

template <int max_sources>
KERNEL_INLINE row_values widen_and_sum(const cuda_args &args, const block_data &data,
                                       const raw_row<max_sources> &row) {
  vec4 sum = combine_pairwise<max_sources>(
      args.common.source_count, [&](int i) { return widen(row.terms[i], data.sources[i].type); },
      [](float a, float b) { return a + b; });
  return {sum, widen(row.w, HALAY_F32), widen(row.m, HALAY_F32), widen(row.v, HALAY_F32),
          widen(row.u, HALAY_F32)};
}

KERNEL_INLINE void add_square(float &sum, float x) { sum = fmaf(x, x, sum); }

template <kernel_op op>
KERNEL_INLINE void compute_row(const block_data &data, int count, row_values &row,
                               norm_accumulators &norms, bool &has_non_finite) {
#pragma unroll
  for (int k = 0; k < VEC_WIDTH; k++) {
    float g = gradient_of(row.sum.at[k], data.unscale, data.grad_scale);
    if (data.wants_statistics && k < count) {
      add_square(norms.stats_gradient.at[k], g);
      add_square(norms.stats_weights.at[k], row.w.at[k]);
      add_square(norms.non_finite.at[k], one_if_not_finite(g));
    }
    weight_state x = {row.w.at[k], row.m.at[k], row.v.at[k], row.u.at[k]};
    if (optimizes(op)) x = optimize(op, &data.coefficients, data.adapted_lr, g, x);
    row.w.at[k] = x.w;
    row.m.at[k] = x.m;
    row.v.at[k] = x.v;
    row.u.at[k] = x.u;
    has_non_finite |= k < count && wrote_non_finite(op, data.first_overflow, x.w, x.v);
    if (!takes_norms(op) || k >= count) continue;
    add_square(norms.weights.at[k], op == KERNEL_SUM_NORM ? zero_if_finite(g) : x.w);
    add_square(norms.direction.at[k], op == KERNEL_SUM_NORM ? g : x.u);
  }
}

template <kernel_op op>
KERNEL_INLINE void store_row(const cuda_args &args, const block_data &data, extent where,
                             const row_values &row) {
  if (uses_m(op, &data.coefficients)) store(data.m, where, row.m);
  if (uses_v(op)) store(data.v, where, row.v);
  if (writes_direction(op)) store(data.sum_or_u, where, row.u);
  if (writes_sum(op) && data.stores_sum) store(data.sum_or_u, where, row.sum);
  if (clears_gradient(op)) store(data.grad, where, vec4{});
  if (op == KERNEL_UNPACK_WEIGHTS) store(data.weights, where, row.sum);
  if (updates_weights(op)) store(data.w, where, row.w);
  if (updates_weights(op) && data.has_master) store(data.weights, where, row.w);
#pragma unroll 1
  for (int i = 0; !writes_direction(op) && i < args.common.destination_count; i++)
    store(operand_at(args.destinations[i], args.common.destination_type, data.offset), where,
          updates_weights(op) ? row.w : row.sum);
}

/* Lane 0 has the result. */
KERNEL_INLINE float fold_sums(vec4 sums) {
#pragma unroll
  for (int gap = WARP_SIZE / 2; gap > 0; gap /= 2)
#pragma unroll
    for (float &sum : sums.at) sum += __shfl_down_sync(~0U, sum, gap);
  return (sums.at[0] + sums.at[2]) + (sums.at[1] + sums.at[3]);
}

template <kernel_op op, int source_type, int max_sources>
KERNEL_INLINE block_data data_of(const cuda_args &args, const kernel_block &block) {
  const kernel_tensor tensor = read_table(args.tables.tensors[block.tensor]);
  block_data data = {};
  data.grad = tensor.grad
                  ? operand_at(tensor.grad, args.common.tensor_type, block.flat - tensor.flat)
                  : operand_at(args.tables.zeros, args.common.tensor_type, 0);
  data.weights = operand_at(tensor.weights, args.common.tensor_type, block.flat - tensor.flat);
  data.sum_or_u = tensor.scratch ? operand_at(tensor.scratch, HALAY_F32, block.state) : data.grad;
  data.sum_or_u.type = HALAY_F32;
  data.offset = block.flat - args.common.origin;
  operand own = op == KERNEL_PACK_WEIGHTS ? data.weights : data.grad;
  if (args.common.source_count == 0) own = data.sum_or_u;
#pragma unroll
  for (int i = 0; i < max_sources; i++) {
    data.sources[i] =
        args.sources[i] ? operand_at(args.sources[i], args.common.source_type, data.offset) : own;
    if (source_type != ANY_TYPE) data.sources[i].type = (halay_dtype)source_type;
  }
  data.stores_sum = !args.common.discards_sum && (own.start != data.sum_or_u.start ||
                                                  args.common.source_count > 1 || args.sources[0]);
  data.wants_statistics =
      source_type == ANY_TYPE && can_take_statistics(op) && args.common.wants_statistics;
  if (!optimizes(op) && !takes_norms(op)) return data;

  data.unscale = read_table(args.tables.scalars->unscale);
  data.grad_scale = read_table(args.tables.scalars->grad_scale);
  data.refreshes = refreshes_masters(op, data.wants_statistics, data.weights.type);
  data.has_master = tensor.master != nullptr;
  data.w = data.has_master ? operand_at(tensor.master, HALAY_F32, block.state) : data.weights;
  data.w.type = HALAY_F32;
  if (!optimizes(op)) return data;

  const kernel_update update = read_table(args.tables.updates[block.tensor]);
  data.coefficients = read_table(args.tables.coefficients[update.coefficients_index]);
  data.adapted_lr = update.adapted_lr;
  data.first_overflow = first_overflow_in(args.common.tensor_type);
  data.m = operand_at(tensor.m, HALAY_F32, block.state);
  data.v = operand_at(tensor.v, HALAY_F32, block.state);
  return data;
}

/* State and destinations are always aligned; a caller's tensors and the sources may not be. */
template <int max_sources>
KERNEL_INLINE bool is_all_aligned(const cuda_args &args, const block_data &data) {
  bool aligned = is_aligned(data.grad) && is_aligned(data.weights);
#pragma unroll
  for (int i = 0; i < max_sources; i++)
    if (i == 0 || i < args.common.source_count) aligned &= is_aligned(data.sources[i]);
  return aligned;
}

/* A batch puts 64 to 128 bytes in flight for each thread, and so at least 32 KiB for each SM. An
 * H100 needs about 16 KiB to cover its memory latency. */
KERNEL_INLINE constexpr int rows_in_flight(kernel_op op, int source_type, int max_sources) {
  if (max_sources == MAX_GPU_OPERANDS)
    return source_type == HALAY_F16 || source_type == HALAY_BF16 ? 2 : 1;
  if (is_optimizer(op)) return 2;
  return op == KERNEL_APPLY_DIRECTION || max_sources == 2 ? 4 : 8;
}

template <kernel_op op, int source_type, int max_sources>
KERNEL_INLINE void run_block(const cuda_args &args, const kernel_block block, int lane) {
  const block_data data = data_of<op, source_type, max_sources>(args, block);
  norm_accumulators norms = {};
  bool has_non_finite = false;
  for_each_vec4<rows_in_flight(op, source_type, max_sources), WARP_SIZE>(
      lane, (int)block.length, is_all_aligned<max_sources>(args, data),
      [&](extent where) { return load_row<op, max_sources>(args, data, where); },
      [&](extent where, const raw_row<max_sources> &raw) {
        row_values row = widen_and_sum(args, data, raw);
        if (data.refreshes && refresh(row.w, raw.weights, data.weights.type) &&
            !updates_weights(op))
          store(data.w, where, row.w);
        compute_row<op>(data, where.count, row, norms, has_non_finite);
        if (op != KERNEL_SUM_NORM || source_type == ANY_TYPE) store_row<op>(args, data, where, row);
      });

  if (has_non_finite)
    record_non_finite(args.tables, args.tables.scalars->non_finite.in_weights, block.tensor);
  if (data.wants_statistics) {
    kernel_statistics found = {fold_sums(norms.stats_gradient), fold_sums(norms.stats_weights),
                               fold_sums(norms.non_finite)};
    if (lane == 0) write_table(args.tables.statistics[block.norm_index], found);
  }
  if (!takes_norms(op)) return;
  kernel_norms folded = {fold_sums(norms.weights), fold_sums(norms.direction)};
  if (lane == 0) write_table(args.tables.norms[block.norm_index], folded);
}

/* A low minimum of thread blocks per SM keeps the compiler from spilling registers to fit more. */
template <kernel_op op, int source_type, int max_sources>
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE,
                                         source_type == ANY_TYPE && max_sources > 2 ? 3 : 4)
    block_kernel(const __grid_constant__ cuda_args args) {
  if (optimizes(op) && read_table(args.tables.scalars->skips)) return;
  if (args.common.abort_flag && read_table(*args.common.abort_flag)) return;
  size_t warp = (size_t)blockIdx.x * THREAD_BLOCK_WARPS + threadIdx.x / WARP_SIZE;
  for (size_t index = args.common.first_block + warp; index < args.common.end_block;
       index += (size_t)gridDim.x * THREAD_BLOCK_WARPS) {
    const kernel_block block = read_table(args.tables.blocks[index]);
    if (args.common.includes_frozen ||
        read_table(args.tables.updates[block.tensor].coefficients_index) != NOT_UPDATED)
      run_block<op, source_type, max_sources>(args, block, (int)(threadIdx.x % WARP_SIZE));
  }
}
