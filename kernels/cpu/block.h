/* Runs one operation on one block. The loop is compiled for a `static_type`: either the one type of
 * all operands, without statistics, or ANY_TYPE, which reads the types at run time. */
#pragma once

#include "core/util.h"
#include "kernels/cpu/operands.h"
#include "kernels/math/checks.h"

#include <stdalign.h>

enum { ANY_TYPE = -1 };

/* These count elements. Hardware prefetchers stop at the end of each page, which costs a tenth of
 * the speed. A loop over fewer arrays must look further ahead to keep as many loads in flight. */
enum { LINE_LENGTH = 16, PREFETCH_DISTANCE = 384, FEW_STREAMS_PREFETCH_DISTANCE = 1024 };

/* A longer tensor has left the cache by the time that its whole direction is written. */
enum { MAX_BLOCKS_TO_FUSE = 512 };

/* ---- Sums of squares. Each kind of sum has NORM_ACCUMULATORS accumulators. */

enum { NORM_W, NORM_DIRECTION, STATS_GRADIENT, STATS_W, STATS_NON_FINITE, SUM_KINDS };

KERNEL_INLINE void add_squares(float *sums, size_t i, real x, size_t count) {
  float padded[LANES];
  if (count != LANES) { /* the spare lanes may hold 0 / 0 */
    store_all(padded, x);
    x = load_some(padded, count);
  }
  float *sum = sums + i % NORM_ACCUMULATORS;
  store_all(sum, real_fma(x, x, load_all(sum)));
}

KERNEL_INLINE void clear_sums(float (*sums)[NORM_ACCUMULATORS], int first, int end) {
  for (int set = first; set < end; set++)
    for (size_t i = 0; i < NORM_ACCUMULATORS; i += LANES) store_all(sums[set] + i, real_splat(0));
}

KERNEL_INLINE float fold_sums(float *sums) {
  for (size_t half = NORM_ACCUMULATORS / 2; half >= LANES; half /= 2)
    for (size_t i = 0; i < half; i += LANES)
      store_all(sums + i, load_all(sums + i) + load_all(sums + half + i));
  return fold_vector(load_all(sums));
}

/* ---- NaN and infinity. Testing each element costs up to a tenth of a step. So the main loop only
 * adds up its results, and the block is searched if that sum is too large or is NaN. */

/* One product shows whether w and v are both finite, but not whether w fits in float16. */
KERNEL_INLINE real add_to_result_sum(kernel_op op, halay_dtype type, weight_state x, real sum) {
  if (!updates_weights(op)) return sum + x.v;
  if (!uses_v(op)) return real_fma(x.w, x.w, sum);
  if (type == HALAY_F16) return sum + real_fma(x.w, x.w, x.v);
  return real_fma(x.w, x.v, sum);
}

/* This is an atomic maximum, because other threads may be recording too. */
/* NOLINTNEXTLINE(readability-non-const-parameter): it misses the atomic write */
static void record_non_finite(const kernel_tables *tables, step_and_tensor *record, size_t tensor) {
  step_and_tensor found = pack_step_and_tensor(tables->scalars->step, (uint32_t)tensor);
  for (step_and_tensor seen = 0; seen < found;)
    if (__atomic_compare_exchange_n(record, &seen, found, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      return;
}

static __attribute__((cold, noinline)) void
search_for_non_finite(kernel_op op, const kernel_args *args, const kernel_block *block) {
  const kernel_tensor *tensor = &args->tables->tensors[block->tensor];
  const float *w = tensor->master ? tensor->master + block->state
                                  : (float *)tensor->weights + (block->flat - tensor->flat);
  for (size_t i = 0; i < block->length; i++)
    if (wrote_non_finite(op, first_overflow_in(args->tensor_type), w[i],
                         uses_v(op) ? tensor->v[block->state + i] : 0)) {
      record_non_finite(args->tables, &args->tables->scalars->non_finite.in_weights, block->tensor);
      return;
    }
}

/* ---- The sum of the sources. */

KERNEL_INLINE operand source(const kernel_args *args, int index, size_t offset, operand own) {
  return args->sources[index] ? operand_at(args->sources[index], args->source_type, offset) : own;
}

/* Sums `count` sources. Returns the source itself if there is one, and otherwise `scratch`. */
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

/* ---- The main loop. It does the tree's last addition and writes the first destination itself, so
 * that with two ranks all arrays are read and written in a single loop. */

typedef struct block_data {
  operand left, right; /* the two are added; right.start may be NULL */
  operand grad, weights;
  operand w, m, v;
  operand sum_or_u;    /* the tensor's scratch, or else its gradient */
  operand destination; /* its start may be NULL */
  float (*sums)[NORM_ACCUMULATORS];
  real *result_sum;
  kernel_coefficients coefficients;
  float unscale, grad_scale, adapted_lr;
  bool streaming, stores_sum, wants_statistics, copies_master, streams_u, prefetches_u;
} block_data;

/* Loads master weights, but takes the 16-bit weight wherever its master does not round to it. */
KERNEL_INLINE real refresh(operand masters, operand weights, size_t i, size_t n, bool stores) {
  real master = load(masters, i, n);
  real weight = load(weights, i, n);
  real rounded = widen(narrow(master, weights.type), weights.type);
  if (stores && __builtin_expect(all_equal(rounded, weight), 1)) return master;
  master = if_equal(rounded, weight, master, weight);
  if (stores) store(masters, i, master, n);
  return master;
}

KERNEL_INLINE real load_w(kernel_op op, const block_data *data, size_t i, size_t n) {
  if (!refreshes_masters(op, data->wants_statistics, data->weights.type))
    return load(data->w, i, n);
  return refresh(data->w, data->weights, i, n, !updates_weights(op));
}

KERNEL_INLINE real update_vector(kernel_op op, const block_data *data, real g, size_t i, size_t n) {
  weight_state x = {.w = load_w(op, data, i, n)};
  if (uses_m(op, &data->coefficients)) x.m = load(data->m, i, n);
  if (uses_v(op)) x.v = load(data->v, i, n);
  if (op == KERNEL_APPLY_DIRECTION) x.u = load(data->sum_or_u, i, n);
  x = optimize(op, &data->coefficients, data->adapted_lr, g, x);
  *data->result_sum = add_to_result_sum(op, data->weights.type, x, *data->result_sum);
  if (uses_m(op, &data->coefficients)) store(data->m, i, x.m, n);
  if (uses_v(op)) store(data->v, i, x.v, n);
  if (writes_direction(op)) store_or_stream(data->sum_or_u, i, x.u, n, data->streams_u);
  if (has_trust_ratios(op)) {
    add_squares(data->sums[NORM_W], i, x.w, n);
    add_squares(data->sums[NORM_DIRECTION], i, x.u, n);
  }
  return x.w;
}

/* Runs the operation on the n elements from i on. */
KERNEL_INLINE void run_vector(kernel_op op, const block_data *data, size_t i, size_t n) {
  real result = real_splat(0);
  if (reads_sources(op)) {
    result = load(data->left, i, n);
    if (data->right.start) result += load(data->right, i, n);
  }
  real g = gradient_of(result, data->unscale, data->grad_scale);
  if (data->wants_statistics) {
    add_squares(data->sums[STATS_GRADIENT], i, g, n);
    add_squares(data->sums[STATS_W], i, load_w(op, data, i, n), n);
    add_squares(data->sums[STATS_NON_FINITE], i, one_if_not_finite(g), n);
  }
  if (optimizes(op)) result = update_vector(op, data, g, i, n);
  if (writes_direction(op)) return;

  if (op == KERNEL_SUM_NORM) {
    add_squares(data->sums[NORM_W], i, zero_if_finite(g), n);
    add_squares(data->sums[NORM_DIRECTION], i, g, n);
  }
  if (data->stores_sum) store(data->sum_or_u, i, result, n);
  if (clears_gradient(op)) store(data->grad, i, real_splat(0), n);
  if (op == KERNEL_UNPACK_WEIGHTS) store_or_stream(data->weights, i, result, n, data->streaming);
  if (updates_weights(op)) store(data->w, i, result, n);
  if (data->copies_master) store(data->weights, i, result, n);
  if (data->destination.start) store_or_stream(data->destination, i, result, n, data->streaming);
}

/* Prefetches into L2, which can have more loads in flight than L1. */
KERNEL_INLINE void prefetch_at(operand array, size_t i) {
  __builtin_prefetch(address_of(array, i), 0, 2);
}

KERNEL_INLINE void prefetch(kernel_op op, const block_data *data, size_t i) {
  i += is_optimizer(op) ? PREFETCH_DISTANCE : FEW_STREAMS_PREFETCH_DISTANCE;
  prefetch_at(reads_sources(op) ? data->left : data->sum_or_u, i);
  if (reads_sources(op) && data->right.start) prefetch_at(data->right, i);
  if (data->prefetches_u) prefetch_at(data->sum_or_u, i);
  if (uses_m(op, &data->coefficients)) prefetch_at(data->m, i);
  if (optimizes(op)) prefetch_at(data->w, i);
  if (refreshes_masters(op, false, data->weights.type)) prefetch_at(data->weights, i);
  if (uses_v(op)) prefetch_at(data->v, i);
}

KERNEL_INLINE bool can_stream_lines(const block_data *data) {
  return data->copies_master && data->streaming && data->weights.type != HALAY_F32 &&
         (uintptr_t)data->weights.start % 64 == 0 &&
         (!data->destination.start || data->destination.type == data->weights.type);
}

/* Runs the operation on one cache line of floats. */
KERNEL_INLINE void run_line(kernel_op op, const block_data *data, size_t i, bool is_in_cache) {
  if (!is_in_cache) prefetch(op, data, i);
  /* Unrolling makes float32 AdamW 9% slower on AVX2, and the other updates faster. */
  if (uses_v(op) && updates_weights(op) && data->weights.type == HALAY_F32) {
#pragma GCC unroll 1
    for (size_t k = 0; k < LINE_LENGTH; k += LANES) run_vector(op, data, i + k, LANES);
    return;
  }
#pragma GCC unroll 2
  for (size_t k = 0; k < LINE_LENGTH; k += LANES) run_vector(op, data, i + k, LANES);
}

/* Updates 16-bit weights, and streams them out in whole cache lines. Returns the elements done. */
KERNEL_INLINE size_t run_lines(kernel_op op, block_data data, size_t length, bool is_in_cache) {
  operand destination = data.destination;
  data.destination.start = NULL;
  data.copies_master = false;
  size_t line = 0;
  for (; line + LINE_LENGTH_16BIT <= length; line += LINE_LENGTH_16BIT) {
    for (size_t i = 0; i < LINE_LENGTH_16BIT; i += LINE_LENGTH)
      run_line(op, &data, line + i, is_in_cache);
    stream_line(data.weights, destination, data.w, line);
  }
  return line;
}

KERNEL_INLINE void copy_out(operand to, operand from, size_t length, bool streaming) {
  size_t i = 0;
  for (; i + LANES <= length; i += LANES)
    store_or_stream(to, i, load(from, i, LANES), LANES, streaming);
  if (i < length) store(to, i, load(from, i, length - i), length - i);
}

/* Leaves the sources and the accumulators to run_block. */
KERNEL_INLINE block_data data_of(kernel_op op, int static_type, const kernel_args *args,
                                 const kernel_block *block) {
  const kernel_tables *tables = args->tables;
  const kernel_tensor *tensor = &tables->tensors[block->tensor];
  const kernel_update *update = &tables->updates[block->tensor];
  bool is_float32 = static_type == HALAY_F32;
  halay_dtype type = static_type == ANY_TYPE ? args->tensor_type : (halay_dtype)static_type;
  block_data data = {.grad = operand_at(tensor->grad, type, block->flat - tensor->flat),
                     .weights = operand_at(tensor->weights, type, block->flat - tensor->flat),
                     .unscale = tables->scalars->unscale,
                     .grad_scale = tables->scalars->grad_scale,
                     .adapted_lr = update->adapted_lr,
                     .streaming = args->streaming,
                     .wants_statistics = static_type == ANY_TYPE && can_take_statistics(op) &&
                                         args->wants_statistics};
  if (!tensor->grad) data.grad = operand_at(tables->zeros, type, 0);
  if (op == KERNEL_UNPACK_WEIGHTS) data.streaming &= (uintptr_t)data.weights.start % 64 == 0;
  data.sum_or_u = tensor->scratch ? floats_at(tensor->scratch, block->state) : data.grad;
  data.w = tensor->master ? floats_at(tensor->master, block->state) : data.weights;
  data.sum_or_u.type = data.w.type = HALAY_F32;
  data.copies_master =
      !is_float32 && updates_weights(op) && (static_type != ANY_TYPE || tensor->master);

  /* Unlike the gradient, scratch has not just been read, so u is streamed or prefetched. */
  if (!is_float32 && writes_direction(op) && tensor->scratch && args->source_count > 0) {
    data.streams_u =
        args->streaming && !(args->may_fuse_apply && tensor->block_count <= MAX_BLOCKS_TO_FUSE);
    data.prefetches_u = !data.streams_u;
  }
  if (optimizes(op)) {
    data.coefficients = tables->coefficients[update->coefficients_index];
    data.m = floats_at(tensor->m, block->state);
    if (uses_v(op)) data.v = floats_at(tensor->v, block->state);
  }
  if (args->destination_count > 0)
    data.destination =
        operand_at(args->destinations[0], static_type == ANY_TYPE ? args->destination_type : type,
                   block->flat - args->origin);
  return data;
}

KERNEL_INLINE void run_block(kernel_op op, int static_type, const kernel_args *args,
                             const kernel_block *block) {
  const kernel_tables *tables = args->tables;
  if (tables->updates[block->tensor].coefficients_index == NOT_UPDATED && !args->includes_frozen)
    return;
  if (optimizes(op) && tables->scalars->skips) return;
  size_t length = block->length;
  size_t offset = block->flat - args->origin;
  alignas(64) float partial_sums[2][BLOCK_LENGTH];
  alignas(64) float sums[SUM_KINDS][NORM_ACCUMULATORS];
  block_data data = data_of(op, static_type, args, block);
  real result_sum = real_splat(0);
  data.sums = sums;
  data.result_sum = &result_sum;

  operand own = op == KERNEL_PACK_WEIGHTS ? data.weights : data.grad;
  if (args->source_count == 0) {
    data.left = data.sum_or_u;
  } else if (reads_sources(op) && args->source_count <= 2) {
    data.left = source(args, 0, offset, own);
    if (args->source_count == 2) data.right = source(args, 1, offset, own);
  } else if (reads_sources(op)) {
    int half = tree_left_size(args->source_count);
    data.left = sum_tree(args, 0, half, offset, own, length, partial_sums[0]);
    data.right =
        sum_tree(args, half, args->source_count - half, offset, own, length, partial_sums[1]);
  }
  if (static_type != ANY_TYPE) data.left.type = data.right.type = (halay_dtype)static_type;
  data.stores_sum = writes_sum(op) && !args->discards_sum &&
                    (data.left.start != data.sum_or_u.start || data.right.start);
  if (takes_norms(op)) clear_sums(sums, NORM_W, STATS_GRADIENT);
  if (data.wants_statistics) clear_sums(sums, STATS_GRADIENT, SUM_KINDS);

  bool is_in_cache = op == KERNEL_APPLY_DIRECTION && args->op != op;
  size_t i = can_stream_lines(&data) ? run_lines(op, data, length, is_in_cache) : 0;
  /* In this copy of the loop the compiler knows that m is unused, which saves a jump a vector. */
  if (has_trait(op, USES_M_WITH_MOMENTUM) && !uses_m(op, &data.coefficients))
    for (; i + LINE_LENGTH <= length; i += LINE_LENGTH) run_line(op, &data, i, is_in_cache);
  for (; i + LINE_LENGTH <= length; i += LINE_LENGTH) run_line(op, &data, i, is_in_cache);
  for (; i < length; i += LANES) run_vector(op, &data, i, min_size(length - i, LANES));

  /* A weight that overflows float16 has a square above 2^31. */
  float limit = data.weights.type == HALAY_F16 ? 0x1p31F : INFINITY;
  if (optimizes(op) && !(fabsf(fold_vector(result_sum)) < limit))
    search_for_non_finite(op, args, block);
  if (takes_norms(op))
    tables->norms[block->norm_index] =
        (kernel_norms){fold_sums(sums[NORM_W]), fold_sums(sums[NORM_DIRECTION])};
  if (data.wants_statistics)
    tables->statistics[block->norm_index] =
        (kernel_statistics){fold_sums(sums[STATS_GRADIENT]), fold_sums(sums[STATS_W]),
                            fold_sums(sums[STATS_NON_FINITE])};
  if (writes_direction(op)) return;
  if (static_type == HALAY_F32 && updates_weights(op) && data.w.start != data.weights.start)
    copy_out(data.weights, data.w, length, false);
  operand result = data.destination;
  if (updates_weights(op)) result = data.w;
  if (writes_sum(op)) result = data.sum_or_u;
  for (int other = 1; other < args->destination_count; other++)
    copy_out(operand_at(args->destinations[other], data.destination.type, offset), result, length,
             args->streaming);
}
