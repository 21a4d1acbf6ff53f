/* The operations on one block. A variant is built for jobs that have one type throughout and
 * nothing to measure; or it is GENERAL. */
#ifndef HALAY_KERNELS_CPU_BLOCK_H
#define HALAY_KERNELS_CPU_BLOCK_H

#include "kernels/cpu/operands.h"

#include "core/util.h"
#include "kernels/math/checks.h"

#include <stdalign.h>

enum { GENERAL = -1 };

/* In elements. Hardware prefetchers stop at each page's end, which costs a tenth of the speed. A
 * loop with fewer streams must look further ahead to keep as many loads in flight. */
enum { LINE_LENGTH = 16, PREFETCH_DISTANCE = 384, FEW_STREAMS_PREFETCH_DISTANCE = 1024 };

/* A longer tensor has left the cache by the end of its first LAMB pass. */
enum { MAX_BLOCKS_TO_FINISH = 512 };

/* ---- Sums of squares. */

enum { WEIGHT_LANES, DIRECTION_LANES, MEASURED_GRADIENT, MEASURED_WEIGHTS, NON_FINITE, LANE_SETS };

KERNEL_INLINE void add_squares(float *lanes, size_t i, real x, size_t count) {
  float kept[LANES];
  if (count != LANES) { /* the spare lanes may hold 0 / 0 */
    store_all(kept, x);
    x = load_some(kept, count);
  }
  float *lane = lanes + i % NORM_LANES;
  store_all(lane, real_fma(x, x, load_all(lane)));
}

KERNEL_INLINE void clear_lanes(float (*lanes)[NORM_LANES], int first, int end) {
  for (int set = first; set < end; set++)
    for (size_t i = 0; i < NORM_LANES; i += LANES) store_all(lanes[set] + i, real_splat(0));
}

KERNEL_INLINE float fold_lanes(float *lanes) {
  for (size_t half = NORM_LANES / 2; half >= LANES; half /= 2)
    for (size_t i = 0; i < half; i += LANES)
      store_all(lanes + i, load_all(lanes + i) + load_all(lanes + half + i));
  return fold_vector(load_all(lanes));
}

/* ---- NaN and infinity. To test each element costs up to a tenth of a step, so the main loop only
 * keeps a rough sum of its results, and a block is searched if that sum is too great. */

/* One product shows whether w and v are both finite, but not whether w fits in float16. */
KERNEL_INLINE real add_to_rough_sum(kernel_op op, halay_dtype type, element x, real sum) {
  if (!updates_weights(op)) return sum + x.v;
  if (!uses_v(op)) return real_fma(x.w, x.w, sum);
  if (type == HALAY_F16) return sum + real_fma(x.w, x.w, x.v);
  return real_fma(x.w, x.v, sum);
}

/* Other threads may be recording too. */
/* NOLINTNEXTLINE(readability-non-const-parameter): it misses the atomic write */
static void record_non_finite(const kernel_tables *tables, step_and_tensor *record, size_t tensor) {
  step_and_tensor found = pack_step_and_tensor(tables->scalars->step, (uint32_t)tensor);
  for (step_and_tensor seen = 0; seen < found;)
    if (__atomic_compare_exchange_n(record, &seen, found, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      return;
}

static __attribute__((cold, noinline)) void search_block(kernel_op op, const kernel_args *args,
                                                         const kernel_block *block) {
  const kernel_tensor *tensor = &args->tables->tensors[block->tensor];
  const float *w = tensor->master ? tensor->master + block->state
                                  : (float *)tensor->weights + (block->flat - tensor->flat);
  for (size_t i = 0; i < block->length; i++)
    if (is_ruined(op, first_overflow_in(args->tensor_type), w[i],
                  uses_v(op) ? tensor->v[block->state + i] : 0)) {
      record_non_finite(args->tables, &args->tables->scalars->non_finite.ruined, block->tensor);
      return;
    }
}

/* ---- The sum of the sources. */

KERNEL_INLINE operand source(const kernel_args *args, int index, size_t offset, operand own) {
  return args->sources[index] ? operand_at(args->sources[index], args->source_type, offset) : own;
}

/* Sums `count` of the sources, into `scratch` if there are several. */
/* NOLINTNEXTLINE(misc-no-recursion): only log2(count) deep */
static operand sum_tree(const kernel_args *args, int first, int count, size_t offset, operand own,
                        size_t length, float *scratch) {
  if (count == 1) return source(args, first, offset, own);
  alignas(64) float right_scratch[BLOCK_LENGTH];
  int half = tree_left_size(count);
  operand left = sum_tree(args, first, half, offset, own, length, scratch);
  operand right = sum_tree(args, first + half, count - half, offset, own, length, right_scratch);
  size_t i = 0;
  for (; i + LANES <= length; i += LANES)
    store_all(scratch + i, load(left, i, LANES) + load(right, i, LANES));
  if (i < length) store_all(scratch + i, load(left, i, length - i) + load(right, i, length - i));
  return floats_at(scratch, 0);
}

/* ---- The main loop. It has the tree's last addition and the first destination, so that on two
 * ranks every stream of memory is in flight at once. */

typedef struct block_view {
  operand left, right; /* the gradient is their sum; `right` may start at NULL */
  operand grad, weights;
  operand w, m, v;
  operand kept;        /* the sum, or LAMB's u */
  operand destination; /* may start at NULL */
  float (*lanes)[NORM_LANES];
  real *rough_sum;
  kernel_coefficients coefficients;
  float unscale, grad_scale, adapted_lr;
  bool streaming, stores_sum, measures, copies_master, streams_u, prefetches_u;
} block_view;

KERNEL_INLINE real update_vector(kernel_op op, const block_view *view, real g, size_t i, size_t n) {
  element x = {.w = load(view->w, i, n)};
  if (uses_m(op, &view->coefficients)) x.m = load(view->m, i, n);
  if (uses_v(op)) x.v = load(view->v, i, n);
  if (op == KERNEL_APPLY_DIRECTION) x.u = load(view->kept, i, n);
  x = optimize(op, &view->coefficients, view->adapted_lr, g, x);
  *view->rough_sum = add_to_rough_sum(op, view->weights.type, x, *view->rough_sum);
  if (uses_m(op, &view->coefficients)) store(view->m, i, x.m, n);
  if (uses_v(op)) store(view->v, i, x.v, n);
  if (writes_direction(op)) {
    publish(view->kept, i, x.u, n, view->streams_u);
    add_squares(view->lanes[WEIGHT_LANES], i, x.w, n);
    add_squares(view->lanes[DIRECTION_LANES], i, x.u, n);
  }
  return x.w;
}

/* Elements i to i + n of the block. */
KERNEL_INLINE void run_vector(kernel_op op, const block_view *view, size_t i, size_t n) {
  real result = real_splat(0);
  if (reads_sources(op)) {
    result = load(view->left, i, n);
    if (view->right.start) result += load(view->right, i, n);
  }
  real g = gradient_of(result, view->unscale, view->grad_scale);
  if (view->measures) {
    add_squares(view->lanes[MEASURED_GRADIENT], i, g, n);
    add_squares(view->lanes[MEASURED_WEIGHTS], i, load(view->w, i, n), n);
    add_squares(view->lanes[NON_FINITE], i, one_if_not_finite(g), n);
  }
  if (optimizes(op)) result = update_vector(op, view, g, i, n);
  if (writes_direction(op)) return;

  if (op == KERNEL_SUM_NORM) {
    add_squares(view->lanes[WEIGHT_LANES], i, zero_if_finite(g), n);
    add_squares(view->lanes[DIRECTION_LANES], i, g, n);
  }
  if (view->stores_sum) store(view->kept, i, result, n);
  if (clears_gradient(op)) store(view->grad, i, real_splat(0), n);
  if (op == KERNEL_UNPACK_WEIGHTS) store(view->weights, i, result, n);
  if (updates_weights(op)) store(view->w, i, result, n);
  if (view->copies_master) store(view->weights, i, result, n);
  if (view->destination.start) publish(view->destination, i, result, n, view->streaming);
}

/* Into the second-level cache, which can have more loads in flight than the first. */
KERNEL_INLINE void fetch(operand array, size_t i) {
  __builtin_prefetch(address_of(array, i), 0, 2);
}

KERNEL_INLINE void prefetch(kernel_op op, const block_view *view, size_t i) {
  i += is_optimizer(op) ? PREFETCH_DISTANCE : FEW_STREAMS_PREFETCH_DISTANCE;
  fetch(reads_sources(op) ? view->left : view->kept, i);
  if (reads_sources(op) && view->right.start) fetch(view->right, i);
  if (view->prefetches_u) fetch(view->kept, i);
  if (uses_m(op, &view->coefficients)) fetch(view->m, i);
  if (optimizes(op)) fetch(view->w, i);
  if (uses_v(op)) fetch(view->v, i);
}

KERNEL_INLINE bool can_stream_lines(const block_view *view) {
  return view->copies_master && view->streaming && view->weights.type != HALAY_F32 &&
         (uintptr_t)view->weights.start % 64 == 0 &&
         (!view->destination.start || view->destination.type == view->weights.type);
}

/* A cache line of floats. */
KERNEL_INLINE void run_line(kernel_op op, const block_view *view, size_t i, bool is_in_cache) {
  if (!is_in_cache) prefetch(op, view, i);
  /* Unrolling makes float32 AdamW 9% slower on AVX2, and the other updates faster. */
  if (uses_v(op) && updates_weights(op) && view->weights.type == HALAY_F32) {
#pragma GCC unroll 1
    for (size_t k = 0; k < LINE_LENGTH; k += LANES) run_vector(op, view, i + k, LANES);
    return;
  }
#pragma GCC unroll 2
  for (size_t k = 0; k < LINE_LENGTH; k += LANES) run_vector(op, view, i + k, LANES);
}

/* An update of 16-bit weights, a whole line of them at a time. Returns how far it got. */
KERNEL_INLINE size_t run_lines(kernel_op op, block_view view, size_t length, bool is_in_cache) {
  operand destination = view.destination;
  view.destination.start = NULL;
  view.copies_master = false;
  size_t line = 0;
  for (; line + HALVES_IN_LINE <= length; line += HALVES_IN_LINE) {
    for (size_t i = 0; i < HALVES_IN_LINE; i += LINE_LENGTH)
      run_line(op, &view, line + i, is_in_cache);
    stream_line(view.weights, destination, view.w, line);
  }
  return line;
}

KERNEL_INLINE void copy_out(operand to, operand from, size_t length, bool streaming) {
  size_t i = 0;
  for (; i + LANES <= length; i += LANES) publish(to, i, load(from, i, LANES), LANES, streaming);
  if (i < length) store(to, i, load(from, i, length - i), length - i);
}

/* All but the sources and the sums. */
KERNEL_INLINE block_view view_of(kernel_op op, int variant, const kernel_args *args,
                                 const kernel_block *block) {
  const kernel_tables *tables = args->tables;
  const kernel_tensor *tensor = &tables->tensors[block->tensor];
  const kernel_update *update = &tables->updates[block->tensor];
  bool is_plain = variant == HALAY_F32;
  halay_dtype type = variant == GENERAL ? args->tensor_type : (halay_dtype)variant;
  block_view view = {.grad = operand_at(tensor->grad, type, block->flat - tensor->flat),
                     .weights = operand_at(tensor->weights, type, block->flat - tensor->flat),
                     .unscale = tables->scalars->unscale,
                     .grad_scale = tables->scalars->grad_scale,
                     .adapted_lr = update->adapted_lr,
                     .streaming = args->streaming,
                     .measures = variant == GENERAL && can_measure(op) && args->measures};
  view.kept = tensor->scratch ? floats_at(tensor->scratch, block->state) : view.grad;
  view.w = tensor->master ? floats_at(tensor->master, block->state) : view.weights;
  view.kept.type = view.w.type = HALAY_F32;
  view.copies_master = !is_plain && updates_weights(op) && (variant != GENERAL || tensor->master);

  /* Unlike a gradient, scratch has not just been read. */
  if (!is_plain && writes_direction(op) && tensor->scratch && args->source_count > 0) {
    view.streams_u =
        args->streaming && !(args->may_finish && tensor->block_count <= MAX_BLOCKS_TO_FINISH);
    view.prefetches_u = !view.streams_u;
  }
  if (optimizes(op)) {
    view.coefficients = tables->coefficients[update->coefficients_index];
    view.m = floats_at(tensor->m, block->state);
    if (uses_v(op)) view.v = floats_at(tensor->v, block->state);
  }
  if (args->destination_count > 0)
    view.destination =
        operand_at(args->destinations[0], variant == GENERAL ? args->destination_type : type,
                   block->flat - args->origin);
  return view;
}

KERNEL_INLINE void run_block(kernel_op op, int variant, const kernel_args *args,
                             const kernel_block *block) {
  const kernel_tables *tables = args->tables;
  if (tables->updates[block->tensor].coefficients_index == NOT_UPDATED && !args->includes_frozen)
    return;
  if (optimizes(op) && tables->scalars->skips) return;
  size_t length = block->length;
  size_t offset = block->flat - args->origin;
  alignas(64) float partial_sums[2][BLOCK_LENGTH];
  alignas(64) float lanes[LANE_SETS][NORM_LANES];
  block_view view = view_of(op, variant, args, block);
  real rough_sum = real_splat(0);
  view.lanes = lanes;
  view.rough_sum = &rough_sum;

  operand own = op == KERNEL_PACK_WEIGHTS ? view.weights : view.grad;
  if (args->source_count == 0) {
    view.left = view.kept;
  } else if (reads_sources(op) && args->source_count <= 2) {
    view.left = source(args, 0, offset, own);
    if (args->source_count == 2) view.right = source(args, 1, offset, own);
  } else if (reads_sources(op)) {
    int half = tree_left_size(args->source_count);
    view.left = sum_tree(args, 0, half, offset, own, length, partial_sums[0]);
    view.right =
        sum_tree(args, half, args->source_count - half, offset, own, length, partial_sums[1]);
  }
  if (variant != GENERAL) view.left.type = view.right.type = (halay_dtype)variant;
  view.stores_sum = keeps_sum(op) && !args->forgets_sum &&
                    (view.left.start != view.kept.start || view.right.start);
  if (takes_norms(op)) clear_lanes(lanes, WEIGHT_LANES, MEASURED_GRADIENT);
  if (view.measures) clear_lanes(lanes, MEASURED_GRADIENT, LANE_SETS);

  bool is_in_cache = op == KERNEL_APPLY_DIRECTION && args->op != op;
  size_t i = can_stream_lines(&view) ? run_lines(op, view, length, is_in_cache) : 0;
  for (; i + LINE_LENGTH <= length; i += LINE_LENGTH) run_line(op, &view, i, is_in_cache);
  for (; i < length; i += LANES) run_vector(op, &view, i, min_size(length - i, LANES));

  float too_great = view.weights.type == HALAY_F16 ? 0x1p31F : INFINITY;
  if (optimizes(op) && !(fabsf(fold_vector(rough_sum)) < too_great)) search_block(op, args, block);
  if (takes_norms(op))
    tables->norms[block->norm_slot] =
        (kernel_norms){fold_lanes(lanes[WEIGHT_LANES]), fold_lanes(lanes[DIRECTION_LANES])};
  if (view.measures)
    tables->statistics[block->norm_slot] =
        (kernel_statistics){fold_lanes(lanes[MEASURED_GRADIENT]),
                            fold_lanes(lanes[MEASURED_WEIGHTS]), fold_lanes(lanes[NON_FINITE])};
  if (writes_direction(op)) return;
  if (variant == HALAY_F32 && updates_weights(op) && view.w.start != view.weights.start)
    copy_out(view.weights, view.w, length, false);
  operand result = view.destination;
  if (updates_weights(op)) result = view.w;
  if (keeps_sum(op)) result = view.kept;
  for (int other = 1; other < args->destination_count; other++)
    copy_out(operand_at(args->destinations[other], view.destination.type, offset), result, length,
             args->streaming);
}

#endif
