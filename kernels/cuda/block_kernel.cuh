/* The operations on blocks. A warp takes a block, a row of 128 elements at a time, so element k of
 * lane l is norm lane 4 * l + k, and a norm needs neither shared memory nor a barrier. */
#ifndef HALAY_KERNELS_CUDA_BLOCK_KERNEL_CUH
#define HALAY_KERNELS_CUDA_BLOCK_KERNEL_CUH

#include "kernels/real_scalar.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/quads.cuh"
#include "kernels/formulas.h"

enum { ROW = WARP_LANES * QUAD };
static_assert((int)ROW == (int)NORM_LANES, "a warp's row holds each norm lane once");

/* A kernel is built for one type of tensor, with one source of that type; or it is GENERAL, and
 * reads from the job the types, the number of sources and whether to measure. */
enum { GENERAL = -1 };

struct block_view {
  operand grad, weights;
  operand w, m, v, kept; /* float32, but for `kept` in a 16-bit tensor without scratch */
  operand own_source;    /* unless the kernel is GENERAL, the only one */
  uint64_t offset;       /* in the sources and destinations */
  kernel_rule rule;
  float unscale, grad_scale, lamb_rate;
  bool has_master, stores_sum, measures;
};

struct row_values {
  quad sum, w, m, v, u;
};

struct norm_lanes {
  quad weights, direction;
  quad measured_gradient, measured_weights, non_finite;
};

KERNEL_INLINE operand source_of(const cuda_job &job, const block_view &view, int index) {
  if (!job.sources[index]) return view.own_source;
  return operand_at(job.sources[index], job.common.source_type, view.offset);
}

KERNEL_INLINE quad sum_sources(const cuda_job &job, const block_view &view, extent where) {
  int count = job.common.source_count;
  quad terms[MAX_GPU_OPERANDS] = {};
#pragma unroll
  for (int i = 0; i < MAX_GPU_OPERANDS; i++)
    if (i == 0 || i < count) terms[i] = load(source_of(job, view, i), where);
#pragma unroll
  for (int gap = 1; gap < MAX_GPU_OPERANDS; gap *= 2)
#pragma unroll
    for (int i = 0; i + gap < MAX_GPU_OPERANDS; i += 2 * gap)
#pragma unroll
      for (int k = 0; k < QUAD; k++)
        if (i + gap < count) terms[i].at[k] += terms[i + gap].at[k];
  return terms[0];
}

template <kernel_op op, int variant>
KERNEL_INLINE row_values load_row(const cuda_job &job, const block_view &view, extent where) {
  row_values row = {};
  if (optimizes(op) || view.measures) row.w = load(view.w, where);
  if (uses_m(op, &view.rule)) row.m = load(view.m, where);
  if (uses_moments(op)) row.v = load(view.v, where);
  if (op == KERNEL_LAMB_APPLY) row.u = load(view.kept, where);
  if (reads_sources(op))
    row.sum = variant == GENERAL ? sum_sources(job, view, where) : load(view.own_source, where);
  return row;
}

KERNEL_INLINE void add_square(float &lane, float x) { lane = fmaf(x, x, lane); }

template <kernel_op op>
KERNEL_INLINE void compute_row(const block_view &view, int count, row_values &row,
                               norm_lanes &norms) {
#pragma unroll
  for (int k = 0; k < QUAD; k++) {
    float g = gradient_of(row.sum.at[k], view.unscale, view.grad_scale);
    if (view.measures && k < count) {
      add_square(norms.measured_gradient.at[k], g);
      add_square(norms.measured_weights.at[k], row.w.at[k]);
      add_square(norms.non_finite.at[k], one_if_not_finite(g));
    }
    element x = {row.w.at[k], row.m.at[k], row.v.at[k], row.u.at[k]};
    if (optimizes(op)) x = optimize(op, &view.rule, view.lamb_rate, g, x);
    row.w.at[k] = x.w;
    row.m.at[k] = x.m;
    row.v.at[k] = x.v;
    row.u.at[k] = x.u;
    if (!takes_norms(op) || k >= count) continue;
    add_square(norms.weights.at[k], op == KERNEL_SUM_NORM ? zero_if_finite(g) : x.w);
    add_square(norms.direction.at[k], op == KERNEL_SUM_NORM ? g : x.u);
  }
}

template <kernel_op op>
KERNEL_INLINE void store_row(const cuda_job &job, const block_view &view, extent where,
                             const row_values &row) {
  if (uses_m(op, &view.rule)) store(view.m, where, row.m);
  if (uses_moments(op)) store(view.v, where, row.v);
  if (op == KERNEL_LAMB_MOMENTS) store(view.kept, where, row.u);
  if (keeps_sum(op) && view.stores_sum) store(view.kept, where, row.sum);
  if (clears_gradient(op)) store(view.grad, where, quad{});
  if (op == KERNEL_UNPACK_WEIGHTS) store(view.weights, where, row.sum);
  if (updates_weights(op)) store(view.w, where, row.w);
  if (updates_weights(op) && view.has_master) store(view.weights, where, row.w);
#pragma unroll 1
  for (int i = 0; op != KERNEL_LAMB_MOMENTS && i < job.common.destination_count; i++)
    store(operand_at(job.destinations[i], job.common.destination_type, view.offset), where,
          updates_weights(op) ? row.w : row.sum);
}

/* No load can move above a store, so the rows' loads all come first, to be in flight together. */
template <kernel_op op, int variant, int rows>
KERNEL_INLINE void run_rows(const cuda_job &job, const block_view &view, extent where,
                            norm_lanes &norms) {
  row_values values[rows];
#pragma unroll
  for (int i = 0; i < rows; i++)
    values[i] =
        load_row<op, variant>(job, view, {where.first + i * ROW, where.count, where.is_whole});
#pragma unroll
  for (int i = 0; i < rows; i++) {
    compute_row<op>(view, where.count, values[i], norms);
    store_row<op>(job, view, {where.first + i * ROW, where.count, where.is_whole}, values[i]);
  }
}

/* Lane 0 has the result. */
KERNEL_INLINE float fold_lanes(quad lanes) {
#pragma unroll
  for (int gap = WARP_LANES / 2; gap > 0; gap /= 2)
#pragma unroll
    for (float &lane : lanes.at) lane += __shfl_down_sync(~0U, lane, gap);
  return (lanes.at[0] + lanes.at[2]) + (lanes.at[1] + lanes.at[3]);
}

template <kernel_op op, int variant>
KERNEL_INLINE block_view view_of(const cuda_job &job, const kernel_block &block) {
  const kernel_tensor &tensor = job.tables.tensors[block.tensor];
  halay_dtype type = variant == GENERAL ? job.common.tensor_type : (halay_dtype)variant;
  block_view view = {};
  view.grad = operand_at(tensor.grad, type, block.flat - tensor.flat);
  view.weights = operand_at(tensor.weights, type, block.flat - tensor.flat);
  view.kept = tensor.scratch ? operand_at(tensor.scratch, HALAY_F32, block.state) : view.grad;
  view.own_source = op == KERNEL_PACK_WEIGHTS ? view.weights : view.grad;
  if (job.common.source_count == 0) view.own_source = view.kept;
  view.stores_sum = !job.common.forgets_sum && (view.own_source.start != view.kept.start ||
                                                job.common.source_count > 1 || job.sources[0]);
  view.measures = variant == GENERAL && can_measure(op) && job.common.measures;
  view.offset = block.flat - job.common.origin;
  if (variant != GENERAL && job.sources[0])
    view.own_source = operand_at(job.sources[0], type, view.offset);
  if (!optimizes(op) && !takes_norms(op)) return view;

  view.unscale = job.tables.scalars->unscale;
  view.grad_scale = job.tables.scalars->grad_scale;
  view.has_master = tensor.master != nullptr;
  view.w = view.has_master ? operand_at(tensor.master, HALAY_F32, block.state) : view.weights;
  view.w.type = view.kept.type = HALAY_F32;
  if (!optimizes(op)) return view;

  const kernel_update &update = job.tables.updates[block.tensor];
  view.rule = job.tables.rules[update.rule];
  view.lamb_rate = update.lamb_rate;
  view.m = operand_at(tensor.m, HALAY_F32, block.state);
  view.v = operand_at(tensor.v, HALAY_F32, block.state);
  return view;
}

/* State and destinations are always aligned; a caller's tensors and the sources may not be. */
template <int variant>
KERNEL_INLINE bool is_all_aligned(const cuda_job &job, const block_view &view) {
  bool aligned = is_aligned(view.grad) && is_aligned(view.weights) && is_aligned(view.own_source);
#pragma unroll 1
  for (int i = 0; variant == GENERAL && i < job.common.source_count; i++)
    aligned = aligned && is_aligned(source_of(job, view, i));
  return aligned;
}

template <kernel_op op, int variant>
KERNEL_INLINE void run_block(const cuda_job &job, const kernel_block block, int lane) {
  /* 64 to 128 bytes in flight for each thread, so 32 KiB or more for each multiprocessor. An H100
   * needs about 16 to cover its memory's latency. */
  constexpr bool uses_state = op == KERNEL_ADAMW || op == KERNEL_SGD || op == KERNEL_LAMB_MOMENTS;
  constexpr int rows = variant == GENERAL ? 1 : (uses_state ? 2 : 4);
  const block_view view = view_of<op, variant>(job, block);
  const int length = (int)block.length;
  norm_lanes norms = {};
  int done = 0;
  if (is_all_aligned<variant>(job, view)) {
#pragma unroll 1
    for (; done + rows * ROW <= length; done += rows * ROW)
      run_rows<op, variant, rows>(job, view, {done + lane * QUAD, QUAD, true}, norms);
  }
#pragma unroll 1
  for (int first = done + lane * QUAD; first < length; first += ROW)
    run_rows<op, variant, 1>(job, view,
                             {first, length - first < QUAD ? length - first : QUAD, false}, norms);

  if (view.measures) {
    kernel_statistics found = {fold_lanes(norms.measured_gradient),
                               fold_lanes(norms.measured_weights), fold_lanes(norms.non_finite)};
    if (lane == 0) job.tables.statistics[block.norm_slot] = found;
  }
  if (!takes_norms(op)) return;
  kernel_norms folded = {fold_lanes(norms.weights), fold_lanes(norms.direction)};
  if (lane == 0) job.tables.norms[block.norm_slot] = folded;
}

/* Asking for only four groups on a multiprocessor keeps the compiler from spilling to fit more. */
template <kernel_op op, int variant>
static __global__ void __launch_bounds__(GROUP_THREADS, 4)
    block_kernel(const __grid_constant__ cuda_job job) {
  if (optimizes(op) && job.tables.scalars->skips) return;
  if (job.common.abort_flag && *job.common.abort_flag) return;
  size_t warp = (size_t)blockIdx.x * GROUP_WARPS + threadIdx.x / WARP_LANES;
  for (size_t index = job.common.first_block + warp; index < job.common.end_block;
       index += (size_t)gridDim.x * GROUP_WARPS) {
    const kernel_block block = job.tables.blocks[index];
    if (job.common.ignores_rules || job.tables.updates[block.tensor].rule != NO_RULE)
      run_block<op, variant>(job, block, (int)(threadIdx.x % WARP_LANES));
  }
}

#endif
