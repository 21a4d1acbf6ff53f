/* The operations on blocks. A warp takes a block, a row of 128 elements at a time, so element k of
 * lane l is norm lane 4 * l + k, and a norm needs neither shared memory nor a barrier. */
#ifndef HALAY_KERNELS_CUDA_BLOCK_KERNEL_CUH
#define HALAY_KERNELS_CUDA_BLOCK_KERNEL_CUH

#include "kernels/cuda/launch.h"
#include "kernels/cuda/quads.cuh"
#include "kernels/cuda/tables.cuh"
#include "kernels/math/checks.h"

static_assert(WARP_LANES * QUAD == NORM_LANES, "a warp's row holds each norm lane once");

/* A kernel is built for up to `max_sources` sources, all of the type `source_type`. Or that type is
 * GENERAL, and the kernel reads from the job each source's type, and whether to measure.
 *
 * Only the GENERAL kernel of KERNEL_SUM_NORM stores anything. A step's norm pass moves as little as
 * two bytes an element, so tests for stores in each row would bound it before the memory does. */
enum { GENERAL = -1 };

struct block_view {
  operand grad, weights;
  operand w, m, v, kept; /* float32 */
  operand sources[MAX_GPU_OPERANDS];
  uint64_t offset; /* in the sources and destinations */
  kernel_coefficients coefficients;
  float unscale, grad_scale, adapted_lr, first_overflow;
  bool has_master, stores_sum, measures;
};

template <int max_sources> struct raw_row { raw_quad terms[max_sources], w, m, v, u; };

struct row_values {
  quad sum, w, m, v, u;
};

struct norm_lanes {
  quad weights, direction;
  quad measured_gradient, measured_weights, non_finite;
};

template <kernel_op op, int max_sources>
KERNEL_INLINE raw_row<max_sources> load_row(const cuda_args &args, const block_view &view,
                                            extent where) {
  raw_row<max_sources> row = {};
  if (optimizes(op) || view.measures) row.w = load(view.w, where);
  if (uses_m(op, &view.coefficients)) row.m = load(view.m, where);
  if (uses_v(op)) row.v = load(view.v, where);
  if (op == KERNEL_APPLY_DIRECTION) row.u = load(view.kept, where);
#pragma unroll
  for (int i = 0; i < max_sources; i++)
    if (reads_sources(op) && (i == 0 || i < args.common.source_count))
      row.terms[i] = load(view.sources[i], where);
  return row;
}

template <int max_sources>
KERNEL_INLINE row_values widen_and_sum(const cuda_args &args, const block_view &view,
                                       const raw_row<max_sources> &row) {
  quad sum = combine_pairwise<max_sources>(
      args.common.source_count, [&](int i) { return widen(row.terms[i], view.sources[i].type); },
      [](float a, float b) { return a + b; });
  return {sum, widen(row.w, HALAY_F32), widen(row.m, HALAY_F32), widen(row.v, HALAY_F32),
          widen(row.u, HALAY_F32)};
}

KERNEL_INLINE void add_square(float &lane, float x) { lane = fmaf(x, x, lane); }

template <kernel_op op>
KERNEL_INLINE void compute_row(const block_view &view, int count, row_values &row,
                               norm_lanes &norms, bool &has_ruined) {
#pragma unroll
  for (int k = 0; k < QUAD; k++) {
    float g = gradient_of(row.sum.at[k], view.unscale, view.grad_scale);
    if (view.measures && k < count) {
      add_square(norms.measured_gradient.at[k], g);
      add_square(norms.measured_weights.at[k], row.w.at[k]);
      add_square(norms.non_finite.at[k], one_if_not_finite(g));
    }
    element x = {row.w.at[k], row.m.at[k], row.v.at[k], row.u.at[k]};
    if (optimizes(op)) x = optimize(op, &view.coefficients, view.adapted_lr, g, x);
    row.w.at[k] = x.w;
    row.m.at[k] = x.m;
    row.v.at[k] = x.v;
    row.u.at[k] = x.u;
    has_ruined |= k < count && is_ruined(op, view.first_overflow, x.w, x.v);
    if (!takes_norms(op) || k >= count) continue;
    add_square(norms.weights.at[k], op == KERNEL_SUM_NORM ? zero_if_finite(g) : x.w);
    add_square(norms.direction.at[k], op == KERNEL_SUM_NORM ? g : x.u);
  }
}

template <kernel_op op>
KERNEL_INLINE void store_row(const cuda_args &args, const block_view &view, extent where,
                             const row_values &row) {
  if (uses_m(op, &view.coefficients)) store(view.m, where, row.m);
  if (uses_v(op)) store(view.v, where, row.v);
  if (writes_direction(op)) store(view.kept, where, row.u);
  if (keeps_sum(op) && view.stores_sum) store(view.kept, where, row.sum);
  if (clears_gradient(op)) store(view.grad, where, quad{});
  if (op == KERNEL_UNPACK_WEIGHTS) store(view.weights, where, row.sum);
  if (updates_weights(op)) store(view.w, where, row.w);
  if (updates_weights(op) && view.has_master) store(view.weights, where, row.w);
#pragma unroll 1
  for (int i = 0; !writes_direction(op) && i < args.common.destination_count; i++)
    store(operand_at(args.destinations[i], args.common.destination_type, view.offset), where,
          updates_weights(op) ? row.w : row.sum);
}

/* Lane 0 has the result. */
KERNEL_INLINE float fold_lanes(quad lanes) {
#pragma unroll
  for (int gap = WARP_LANES / 2; gap > 0; gap /= 2)
#pragma unroll
    for (float &lane : lanes.at) lane += __shfl_down_sync(~0U, lane, gap);
  return (lanes.at[0] + lanes.at[2]) + (lanes.at[1] + lanes.at[3]);
}

template <kernel_op op, int source_type, int max_sources>
KERNEL_INLINE block_view view_of(const cuda_args &args, const kernel_block &block) {
  const kernel_tensor tensor = read_table(args.tables.tensors[block.tensor]);
  block_view view = {};
  view.grad = operand_at(tensor.grad, args.common.tensor_type, block.flat - tensor.flat);
  view.weights = operand_at(tensor.weights, args.common.tensor_type, block.flat - tensor.flat);
  view.kept = tensor.scratch ? operand_at(tensor.scratch, HALAY_F32, block.state) : view.grad;
  view.kept.type = HALAY_F32;
  view.offset = block.flat - args.common.origin;
  operand own = op == KERNEL_PACK_WEIGHTS ? view.weights : view.grad;
  if (args.common.source_count == 0) own = view.kept;
#pragma unroll
  for (int i = 0; i < max_sources; i++) {
    view.sources[i] =
        args.sources[i] ? operand_at(args.sources[i], args.common.source_type, view.offset) : own;
    if (source_type != GENERAL) view.sources[i].type = (halay_dtype)source_type;
  }
  view.stores_sum = !args.common.forgets_sum && (own.start != view.kept.start ||
                                                 args.common.source_count > 1 || args.sources[0]);
  view.measures = source_type == GENERAL && can_measure(op) && args.common.measures;
  if (!optimizes(op) && !takes_norms(op)) return view;

  view.unscale = read_table(args.tables.scalars->unscale);
  view.grad_scale = read_table(args.tables.scalars->grad_scale);
  view.has_master = tensor.master != nullptr;
  view.w = view.has_master ? operand_at(tensor.master, HALAY_F32, block.state) : view.weights;
  view.w.type = HALAY_F32;
  if (!optimizes(op)) return view;

  const kernel_update update = read_table(args.tables.updates[block.tensor]);
  view.coefficients = read_table(args.tables.coefficients[update.coefficients_index]);
  view.adapted_lr = update.adapted_lr;
  view.first_overflow = first_overflow_in(args.common.tensor_type);
  view.m = operand_at(tensor.m, HALAY_F32, block.state);
  view.v = operand_at(tensor.v, HALAY_F32, block.state);
  return view;
}

/* State and destinations are always aligned; a caller's tensors and the sources may not be. */
template <int max_sources>
KERNEL_INLINE bool is_all_aligned(const cuda_args &args, const block_view &view) {
  bool aligned = is_aligned(view.grad) && is_aligned(view.weights);
#pragma unroll
  for (int i = 0; i < max_sources; i++)
    if (i == 0 || i < args.common.source_count) aligned &= is_aligned(view.sources[i]);
  return aligned;
}

/* A batch has 64 to 128 bytes in flight for each thread, so 32 KiB or more for each multiprocessor.
 * An H100 needs about 16 KiB to cover its memory's latency. */
KERNEL_INLINE constexpr int rows_per_batch(kernel_op op, int source_type, int max_sources) {
  if (max_sources == MAX_GPU_OPERANDS)
    return source_type == HALAY_F16 || source_type == HALAY_BF16 ? 2 : 1;
  if (is_optimizer(op)) return 2;
  return op == KERNEL_APPLY_DIRECTION || max_sources == 2 ? 4 : 8;
}

template <kernel_op op, int source_type, int max_sources>
KERNEL_INLINE void run_block(const cuda_args &args, const kernel_block block, int lane) {
  const block_view view = view_of<op, source_type, max_sources>(args, block);
  norm_lanes norms = {};
  bool has_ruined = false;
  for_each_quad<rows_per_batch(op, source_type, max_sources), WARP_LANES>(
      lane, (int)block.length, is_all_aligned<max_sources>(args, view),
      [&](extent where) { return load_row<op, max_sources>(args, view, where); },
      [&](extent where, const raw_row<max_sources> &raw) {
        row_values row = widen_and_sum(args, view, raw);
        compute_row<op>(view, where.count, row, norms, has_ruined);
        if (op != KERNEL_SUM_NORM || source_type == GENERAL) store_row<op>(args, view, where, row);
      });

  if (has_ruined)
    record_non_finite(args.tables, args.tables.scalars->non_finite.ruined, block.tensor);
  if (view.measures) {
    kernel_statistics found = {fold_lanes(norms.measured_gradient),
                               fold_lanes(norms.measured_weights), fold_lanes(norms.non_finite)};
    if (lane == 0) write_table(args.tables.statistics[block.norm_slot], found);
  }
  if (!takes_norms(op)) return;
  kernel_norms folded = {fold_lanes(norms.weights), fold_lanes(norms.direction)};
  if (lane == 0) write_table(args.tables.norms[block.norm_slot], folded);
}

/* Asking for few groups on a multiprocessor keeps the compiler from spilling to fit more. */
template <kernel_op op, int source_type, int max_sources>
static __global__ void __launch_bounds__(GROUP_THREADS,
                                         source_type == GENERAL && max_sources > 2 ? 3 : 4)
    block_kernel(const __grid_constant__ cuda_args args) {
  if (optimizes(op) && read_table(args.tables.scalars->skips)) return;
  if (args.common.abort_flag && read_table(*args.common.abort_flag)) return;
  size_t warp = (size_t)blockIdx.x * GROUP_WARPS + threadIdx.x / WARP_LANES;
  for (size_t index = args.common.first_block + warp; index < args.common.end_block;
       index += (size_t)gridDim.x * GROUP_WARPS) {
    const kernel_block block = read_table(args.tables.blocks[index]);
    if (args.common.includes_frozen ||
        read_table(args.tables.updates[block.tensor].coefficients_index) != NOT_UPDATED)
      run_block<op, source_type, max_sources>(args, block, (int)(threadIdx.x % WARP_LANES));
  }
}

#endif
