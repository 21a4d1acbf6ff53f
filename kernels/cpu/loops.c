/* The CPU's loops around the formulas. This file is compiled once for each instruction set. */
#include "kernels/cpu/loops.h"

#include "kernels/cpu/simd.h"

#include "core/util.h"
#include "kernels/formulas.h"

#include <stdalign.h>
#include <string.h>

/* In elements. Hardware prefetchers stop at each page's end, which costs a tenth of the speed. A
 * loop with fewer streams must look further ahead to keep as many loads in flight. */
enum { LINE_LENGTH = 16, PREFETCH_DISTANCE = 384, FEW_STREAMS_PREFETCH_DISTANCE = 1024 };

/* A longer tensor has left the cache by the end of its first LAMB pass. */
enum { MAX_BLOCKS_TO_FINISH = 512 };

/* ---- Whole vectors and ragged ends share one body; `count` is a constant for whole ones. */

KERNEL_INLINE real load(const float *from, size_t count) {
  return count == LANES ? load_all(from) : load_some(from, count);
}

KERNEL_INLINE void store(float *to, real x, size_t count) {
  if (count == LANES)
    store_all(to, x);
  else
    store_some(to, x, count);
}

KERNEL_INLINE void publish(float *to, real x, size_t count, bool streaming) {
  if (streaming && count == LANES)
    stream_all(to, x);
  else
    store(to, x, count);
}

KERNEL_INLINE void add_squares(float *lanes, size_t i, real x, size_t count) {
  float kept[LANES];
  if (count != LANES) { /* the spare lanes may hold 0 / 0 */
    store_all(kept, x);
    x = load_some(kept, count);
  }
  float *lane = lanes + i % NORM_LANES;
  store_all(lane, real_fma(x, x, load_all(lane)));
}

KERNEL_INLINE float fold_lanes(float *lanes) {
  for (size_t half = NORM_LANES / 2; half >= LANES; half /= 2)
    for (size_t i = 0; i < half; i += LANES)
      store_all(lanes + i, load_all(lanes + i) + load_all(lanes + half + i));
  return fold_vector(load_all(lanes));
}

/* ---- The sum of the sources. */

KERNEL_INLINE const float *source(const kernel_job *job, int index, size_t offset,
                                  const float *own) {
  return job->sources[index] ? (const float *)job->sources[index] + offset : own;
}

/* Sums `count` of the sources into `scratch`, and returns it. */
/* NOLINTNEXTLINE(misc-no-recursion): only log2(count) deep */
static const float *sum_tree(const kernel_job *job, int first, int count, size_t offset,
                             const float *own, size_t length, float *scratch) {
  if (count == 1) return source(job, first, offset, own);
  alignas(64) float right_scratch[BLOCK_LENGTH];
  int half = tree_left_size(count);
  const float *left = sum_tree(job, first, half, offset, own, length, scratch);
  const float *right =
      sum_tree(job, first + half, count - half, offset, own, length, right_scratch);
  size_t i = 0;
  for (; i + LANES <= length; i += LANES)
    store_all(scratch + i, load_all(left + i) + load_all(right + i));
  for (; i < length; i++) scratch[i] = left[i] + right[i];
  return scratch;
}

/* ---- One block. The tree's last addition and the first destination are part of the main loop, so
 * that on two ranks every stream of memory is in flight at once. */

typedef struct block_view {
  const float *left, *right; /* the gradient is their sum; `right` may be NULL */
  float *grad, *w, *m, *v;
  float *kept;        /* the sum, or LAMB's u */
  float *destination; /* may be NULL */
  float *w_lanes, *direction_lanes;
  kernel_rule rule;
  float grad_scale, lamb_rate;
  bool streaming;
} block_view;

KERNEL_INLINE real update_vector(kernel_op op, const block_view *view, real sum, size_t i,
                                 size_t n) {
  element x = {.w = load(view->w + i, n)};
  if (uses_m(op, &view->rule)) x.m = load(view->m + i, n);
  if (uses_moments(op)) x.v = load(view->v + i, n);
  if (op == KERNEL_LAMB_APPLY) x.u = load(view->kept + i, n);
  x = optimize(op, &view->rule, view->lamb_rate, sum * real_splat(view->grad_scale), x);
  if (uses_m(op, &view->rule)) store(view->m + i, x.m, n);
  if (uses_moments(op)) store(view->v + i, x.v, n);
  if (op == KERNEL_LAMB_MOMENTS) {
    store(view->kept + i, x.u, n);
    add_squares(view->w_lanes, i, x.w, n);
    add_squares(view->direction_lanes, i, x.u, n);
  }
  return x.w;
}

/* Elements i to i + n of the block. */
KERNEL_INLINE void run_vector(kernel_op op, const block_view *view, size_t i, size_t n) {
  real result = real_splat(0);
  if (reads_sources(op)) {
    result = load(view->left + i, n);
    if (view->right) result += load(view->right + i, n);
  }
  if (optimizes(op)) result = update_vector(op, view, result, i, n);
  if (op == KERNEL_LAMB_MOMENTS) return;

  if (op == KERNEL_SUM_NORM) {
    real g = result * real_splat(view->grad_scale);
    add_squares(view->w_lanes, i, zero_if_finite(g), n);
    add_squares(view->direction_lanes, i, g, n);
  }
  bool is_in_place = view->left == view->kept && !view->right;
  if (keeps_sum(op) && !is_in_place) store(view->kept + i, result, n);
  if (clears_gradient(op)) store(view->grad + i, real_splat(0), n);
  if (op == KERNEL_UNPACK_WEIGHTS || updates_weights(op)) store(view->w + i, result, n);
  if (view->destination) publish(view->destination + i, result, n, view->streaming);
}

KERNEL_INLINE void prefetch(kernel_op op, const block_view *view, size_t i) {
  i += uses_moments(op) || op == KERNEL_SGD ? PREFETCH_DISTANCE : FEW_STREAMS_PREFETCH_DISTANCE;
  if (reads_sources(op)) {
    __builtin_prefetch(view->left + i);
    if (view->right) __builtin_prefetch(view->right + i);
  } else {
    __builtin_prefetch(view->kept + i);
  }
  if (op == KERNEL_SGD && view->rule.has_momentum) __builtin_prefetch(view->m + i);
  if (optimizes(op)) __builtin_prefetch(view->w + i);
  if (uses_moments(op)) {
    __builtin_prefetch(view->m + i);
    __builtin_prefetch(view->v + i);
  }
}

static void copy_out(float *to, const float *from, size_t length, bool streaming) {
  size_t i = 0;
  for (; i + LANES <= length; i += LANES) publish(to + i, load_all(from + i), LANES, streaming);
  for (; i < length; i++) to[i] = from[i];
}

KERNEL_INLINE void run_block(kernel_op op, const kernel_job *job, const kernel_block *block) {
  const kernel_tables *tables = job->tables;
  const kernel_update *update = &tables->updates[block->tensor];
  if (update->rule == NO_RULE && !job->ignores_rules) return;
  if (optimizes(op) && tables->scalars->skips) return;
  const kernel_tensor *tensor = &tables->tensors[block->tensor];
  size_t length = block->length;
  size_t offset = block->flat - job->origin;
  float *weights = (float *)tensor->weights + (block->flat - tensor->flat);

  alignas(64) float halves[2][BLOCK_LENGTH];
  alignas(64) float lanes[2][NORM_LANES];
  block_view view = {.grad = (float *)tensor->grad + (block->flat - tensor->flat),
                     .w = weights,
                     .w_lanes = lanes[0],
                     .direction_lanes = lanes[1],
                     .grad_scale = tables->scalars->grad_scale,
                     .lamb_rate = update->lamb_rate,
                     .streaming = job->streaming};
  view.kept = tensor->scratch ? tensor->scratch + block->state : view.grad;
  if (optimizes(op)) {
    view.rule = tables->rules[update->rule];
    view.m = tensor->m + block->state;
    if (uses_moments(op)) view.v = tensor->v + block->state;
    if (tensor->master) view.w = tensor->master + block->state;
  }
  if (job->destination_count > 0) view.destination = (float *)job->destinations[0] + offset;
  const float *own = op == KERNEL_PACK_WEIGHTS ? weights : view.grad;
  if (job->source_count == 0) {
    view.left = view.kept;
  } else if (reads_sources(op) && job->source_count <= 2) {
    view.left = source(job, 0, offset, own);
    if (job->source_count == 2) view.right = source(job, 1, offset, own);
  } else if (reads_sources(op)) {
    int half = tree_left_size(job->source_count);
    int rest = job->source_count - half;
    view.left = sum_tree(job, 0, half, offset, own, length, halves[0]);
    view.right = sum_tree(job, half, rest, offset, own, length, halves[1]);
  }
  if (takes_norms(op))
    for (size_t i = 0; i < NORM_LANES; i += LANES) {
      store_all(lanes[0] + i, real_splat(0));
      store_all(lanes[1] + i, real_splat(0));
    }

  bool is_in_cache = op == KERNEL_LAMB_APPLY && job->op == KERNEL_LAMB_MOMENTS;
  size_t i = 0;
  for (; i + LANES <= length; i += LANES) {
    if (i % LINE_LENGTH == 0 && !is_in_cache) prefetch(op, &view, i);
    run_vector(op, &view, i, LANES);
  }
  if (i < length) run_vector(op, &view, i, length - i);

  if (takes_norms(op))
    tables->norms[block->norm_slot] = (kernel_norms){fold_lanes(lanes[0]), fold_lanes(lanes[1])};
  if (op == KERNEL_LAMB_MOMENTS) return;
  if (view.w != weights) copy_out(weights, view.w, length, false);
  const float *result = view.w;
  if (keeps_sum(op)) result = view.kept;
  if (op == KERNEL_PACK || op == KERNEL_PACK_WEIGHTS || clears_gradient(op))
    result = view.destination;
  for (int other = 1; other < job->destination_count; other++)
    copy_out((float *)job->destinations[other] + offset, result, length, job->streaming);
}

KERNEL_INLINE void run_blocks(kernel_op op, const kernel_job *job, size_t first, size_t end) {
  for (size_t block = first; block < end; block++) run_block(op, job, &job->tables->blocks[block]);
}

static void add_checksum(const kernel_tables *tables, size_t first, size_t end) {
  uint32_t sum = 0;
  for (const kernel_block *block = tables->blocks + first; block < tables->blocks + end; block++) {
    const kernel_tensor *tensor = &tables->tensors[block->tensor];
    const float *weights = (const float *)tensor->weights + (block->flat - tensor->flat);
    for (size_t i = 0; i < block->length; i++) {
      uint32_t bits = 0;
      memcpy(&bits, &weights[i], sizeof bits);
      sum += checksum_term(bits, (uint32_t)block->flat + (uint32_t)i);
    }
  }
  __atomic_fetch_add(&tables->scalars->checksum, sum, __ATOMIC_RELAXED);
}

/* ---- Whole tensors. */

/* Lanes that have had no term are left out, which changes no bit and suits small tensors. */
typedef struct sum_lanes {
  kernel_sums lanes[NORM_LANES];
  size_t terms;
} sum_lanes;

KERNEL_INLINE void add_term(sum_lanes *self, double weights, double direction) {
  kernel_sums *lane = &self->lanes[self->terms % NORM_LANES];
  if (self->terms++ < NORM_LANES) *lane = (kernel_sums){0, 0};
  add_sums(lane, weights, direction);
}

KERNEL_INLINE kernel_sums fold_terms(sum_lanes *self) {
  size_t used = self->terms < NORM_LANES ? self->terms : NORM_LANES;
  while (used > 1) {
    size_t half = (size_t)tree_left_size((int)used);
    for (size_t i = half; i < used; i++)
      add_sums(&self->lanes[i - half], self->lanes[i].weights, self->lanes[i].direction);
    used = half;
  }
  return used ? self->lanes[0] : (kernel_sums){0, 0};
}

static kernel_sums sum_tensor(const kernel_tables *tables, size_t index) {
  const kernel_tensor *tensor = &tables->tensors[index];
  sum_lanes sums;
  sums.terms = 0;
  for (size_t i = 0; i < tensor->block_count && tables->updates[index].rule != NO_RULE; i++) {
    kernel_norms norms = tables->norms[tables->blocks[tensor->first_block + i].norm_slot];
    add_term(&sums, (double)norms.weights, (double)norms.direction);
  }
  return fold_terms(&sums);
}

static void set_lamb_rate(const kernel_tables *tables, size_t tensor) {
  kernel_update *update = &tables->updates[tensor];
  if (update->rule == NO_RULE || !tables->tensors[tensor].is_held) return;
  kernel_sums sums = sum_tensor(tables, tensor);
  update->lamb_rate = lamb_rate(&tables->rules[update->rule], sums.weights, sums.direction);
}

static void clip_model(const kernel_job *job) {
  sum_lanes sums = {0};
  for (size_t tensor = 0; tensor < job->tables->tensor_count; tensor++) {
    kernel_sums term = sum_tensor(job->tables, tensor);
    add_term(&sums, term.weights, term.direction);
  }
  clip(job->tables->scalars, fold_terms(&sums), job->max_grad_norm, job->skips_non_finite);
}

static void lamb_apply(const kernel_job *job, size_t first, size_t end) {
  run_blocks(KERNEL_LAMB_APPLY, job, first, end);
}

static void lamb_moments(const kernel_job *job) {
  const kernel_tables *tables = job->tables;
  for (size_t block = job->first_block; block < job->end_block; block++) {
    run_block(KERNEL_LAMB_MOMENTS, job, &tables->blocks[block]);
    size_t index = tables->blocks[block].tensor;
    const kernel_tensor *tensor = &tables->tensors[index];
    bool is_whole = tensor->first_block >= job->first_block &&
                    tensor->first_block + tensor->block_count == block + 1;
    if (job->may_finish && is_whole && tensor->block_count <= MAX_BLOCKS_TO_FINISH) {
      set_lamb_rate(tables, index);
      lamb_apply(job, tensor->first_block, block + 1);
      tables->updates[index].rule = NO_RULE;
    }
  }
}

void RUN_JOB(const kernel_job *job) {
  size_t first = job->first_block;
  size_t end = job->end_block;
  switch (job->op) {
  case KERNEL_SUM: run_blocks(KERNEL_SUM, job, first, end); break;
  case KERNEL_SUM_NORM: run_blocks(KERNEL_SUM_NORM, job, first, end); break;
  case KERNEL_PACK: run_blocks(KERNEL_PACK, job, first, end); break;
  case KERNEL_STASH: run_blocks(KERNEL_STASH, job, first, end); break;
  case KERNEL_ZERO: run_blocks(KERNEL_ZERO, job, first, end); break;
  case KERNEL_PACK_WEIGHTS: run_blocks(KERNEL_PACK_WEIGHTS, job, first, end); break;
  case KERNEL_UNPACK_WEIGHTS: run_blocks(KERNEL_UNPACK_WEIGHTS, job, first, end); break;
  case KERNEL_CHECKSUM: add_checksum(job->tables, first, end); break;
  case KERNEL_ADAMW: run_blocks(KERNEL_ADAMW, job, first, end); break;
  case KERNEL_SGD: run_blocks(KERNEL_SGD, job, first, end); break;
  case KERNEL_LAMB_MOMENTS: lamb_moments(job); break;
  case KERNEL_LAMB_APPLY: lamb_apply(job, first, end); break;
  case KERNEL_CLIP: clip_model(job); break;
  case KERNEL_LAMB_RATES:
    for (size_t i = 0; i < job->tables->tensor_count; i++) set_lamb_rate(job->tables, i);
    break;
  }
  /* Streaming stores are not ordered by the release that tells other ranks about them. */
  if (job->streaming) stream_fence();
}
