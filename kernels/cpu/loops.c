/* The CPU's kernels. This file is compiled once for each instruction set. */
#include "kernels/cpu/loops.h"

#include "kernels/cpu/block.h"

/* More than two 16-bit sources need ANY_TYPE, because their partial sums are float32. */
KERNEL_INLINE int static_type_for(kernel_op op, const kernel_args *args) {
  halay_dtype type = args->tensor_type;
  if (args->wants_statistics || (args->destination_count > 0 && args->destination_type != type))
    return ANY_TYPE;
  if (type == HALAY_F32)
    return args->source_count == 0 || args->source_type == type ? HALAY_F32 : ANY_TYPE;
  bool has_own_type =
      args->source_type == type && (args->source_count == 1 || args->source_count == 2);
  return has_own_type || !reads_sources(op) ? (int)type : ANY_TYPE;
}

KERNEL_INLINE void run_blocks_as(kernel_op op, int static_type, const kernel_args *args,
                                 size_t first, size_t end) {
  for (size_t block = first; block < end; block++)
    run_block(op, static_type, args, &args->tables->blocks[block]);
}

KERNEL_INLINE void run_blocks(kernel_op op, const kernel_args *args, size_t first, size_t end) {
  int static_type = static_type_for(op, args);
  bool is_hot = LANES > 1 && (optimizes(op) || op == KERNEL_SUM_NORM);
  if (static_type == HALAY_F32)
    run_blocks_as(op, HALAY_F32, args, first, end);
  else if (is_hot && static_type == HALAY_F16)
    run_blocks_as(op, HALAY_F16, args, first, end);
  else if (is_hot && static_type == HALAY_BF16)
    run_blocks_as(op, HALAY_BF16, args, first, end);
  else
    run_blocks_as(op, ANY_TYPE, args, first, end);
}

/* Adds the terms of `length` elements from i on, which are at most a cache line of floats. */
KERNEL_INLINE void checksum_line(operand from, size_t i, size_t length, uint32_t position,
                                 uint32_t *sums) {
  alignas(64) union {
    float values[LINE_LENGTH];
    uint32_t bits[LINE_LENGTH];
  } line = {0};
  prefetch_at(from, i + FEW_STREAMS_PREFETCH_DISTANCE);
  for (size_t k = 0; k < length; k += LANES)
    store_all(line.values + k, load(from, i + k, min_size(length - k, LANES)));
#pragma GCC unroll 1
  for (uint32_t k = 0; k < length; k++) sums[k] += checksum_term(line.bits[k], position + k);
}

static void add_checksum(const kernel_args *args) {
  const kernel_tables *tables = args->tables;
  uint32_t sums[LINE_LENGTH] = {0};
  for (size_t index = args->first_block; index < args->end_block; index++) {
    const kernel_block block = tables->blocks[index];
    const void *array = NULL;
    size_t offset =
        checksum_input(args->op, tables, &tables->tensors[block.tensor], &block, &array);
    operand from = operand_at(array, args->tensor_type, offset);
    size_t i = 0;
    for (; i + LINE_LENGTH <= block.length; i += LINE_LENGTH)
      checksum_line(from, i, LINE_LENGTH, (uint32_t)(block.flat + i), sums);
    checksum_line(from, i, block.length - i, (uint32_t)(block.flat + i), sums);
  }
  for (size_t k = 1; k < LINE_LENGTH; k++) sums[0] += sums[k];
  __atomic_fetch_add(&tables->scalars->checksum, sums[0], __ATOMIC_RELAXED);
}

static void refresh_masters(const kernel_args *args) {
  const kernel_block *blocks = args->tables->blocks;
  for (const kernel_block *block = blocks + args->first_block;
       block < blocks + args->end_block && args->tensor_type != HALAY_F32; block++) {
    const kernel_tensor *tensor = &args->tables->tensors[block->tensor];
    operand masters = floats_at(tensor->master, block->state);
    operand weights = operand_at(tensor->weights, args->tensor_type, block->flat - tensor->flat);
    size_t i = 0;
    for (; i + LANES <= block->length; i += LANES) refresh(masters, weights, i, LANES, true);
    if (i < block->length) refresh(masters, weights, i, block->length - i, true);
  }
}

/* ---- Norms of whole tensors. */

/* Unused accumulators are never touched, which changes no bit and speeds up small tensors. */
typedef struct double_accumulators {
  kernel_sums accumulators[NORM_ACCUMULATORS];
  size_t terms;
} double_accumulators;

KERNEL_INLINE void add_term(double_accumulators *self, double weights, double direction) {
  kernel_sums *accumulator = &self->accumulators[self->terms % NORM_ACCUMULATORS];
  if (self->terms++ < NORM_ACCUMULATORS) *accumulator = (kernel_sums){0, 0};
  add_sums(accumulator, weights, direction);
}

KERNEL_INLINE kernel_sums fold_terms(double_accumulators *self) {
  size_t used = self->terms < NORM_ACCUMULATORS ? self->terms : NORM_ACCUMULATORS;
  while (used > 1) {
    size_t half = (size_t)tree_left_size((int)used);
    for (size_t i = half; i < used; i++)
      add_sums(&self->accumulators[i - half], self->accumulators[i].weights,
               self->accumulators[i].direction);
    used = half;
  }
  return used ? self->accumulators[0] : (kernel_sums){0, 0};
}

static kernel_sums sum_tensor(const kernel_tables *tables, size_t index) {
  const kernel_tensor *tensor = &tables->tensors[index];
  double_accumulators sums;
  sums.terms = 0;
  for (size_t i = 0;
       i < tensor->block_count && tables->updates[index].coefficients_index != NOT_UPDATED; i++) {
    kernel_norms norms = tables->norms[tables->blocks[tensor->first_block + i].norm_index];
    add_term(&sums, (double)norms.weights, (double)norms.direction);
  }
  return fold_terms(&sums);
}

static void set_adapted_lr(const kernel_tables *tables, size_t tensor) {
  kernel_update *update = &tables->updates[tensor];
  if (update->coefficients_index == NOT_UPDATED || !tables->tensors[tensor].is_held) return;
  kernel_sums sums = sum_tensor(tables, tensor);
  update->adapted_lr =
      adapt_lr(&tables->coefficients[update->coefficients_index], sums.weights, sums.direction);
}

static void clip_model(const kernel_args *args) {
  double_accumulators sums = {0};
  for (size_t tensor = 0; tensor < args->tables->tensor_count; tensor++) {
    kernel_sums term = sum_tensor(args->tables, tensor);
    add_term(&sums, term.weights, term.direction);
    if (!args->limits.may_skip && !isfinite(term.direction))
      record_non_finite(args->tables, &args->tables->scalars->non_finite.in_gradient, tensor);
  }
  clip(args->tables->scalars, fold_terms(&sums), args->limits);
}

static void apply_direction(const kernel_args *args, size_t first, size_t end) {
  run_blocks(KERNEL_APPLY_DIRECTION, args, first, end);
}

KERNEL_INLINE void run_optimizer(kernel_op op, const kernel_args *args) {
  if (!has_trust_ratios(op)) {
    run_blocks(op, args, args->first_block, args->end_block);
    return;
  }
  const kernel_tables *tables = args->tables;
  for (size_t block = args->first_block; block < args->end_block; block++) {
    run_blocks(op, args, block, block + 1);
    size_t index = tables->blocks[block].tensor;
    const kernel_tensor *tensor = &tables->tensors[index];
    bool is_whole = tensor->first_block >= args->first_block &&
                    tensor->first_block + tensor->block_count == block + 1;
    if (args->may_fuse_apply && is_whole && tensor->block_count <= MAX_BLOCKS_TO_FUSE) {
      set_adapted_lr(tables, index);
      apply_direction(args, tensor->first_block, block + 1);
      tables->updates[index].coefficients_index = NOT_UPDATED;
    }
  }
}

/* Each optimizer gets a function of its own. Inlined into one, LAMB's loops ran up to 10% slower.
 */
#define DEFINE_LOOPS(name, op, traits)                                                             \
  static __attribute__((noinline)) void run_##name(const kernel_args *args) {                      \
    run_optimizer(op, args);                                                                       \
  }
FOR_EACH_OPTIMIZER(DEFINE_LOOPS)

void RUN_KERNEL(const kernel_args *args) {
  size_t first = args->first_block;
  size_t end = args->end_block;
  switch (args->op) {
#define OPTIMIZER_CASE(name, op, traits)                                                           \
  case op: run_##name(args); break;
    FOR_EACH_OPTIMIZER(OPTIMIZER_CASE)
  case KERNEL_SUM: run_blocks(KERNEL_SUM, args, first, end); break;
  case KERNEL_SUM_NORM: run_blocks(KERNEL_SUM_NORM, args, first, end); break;
  case KERNEL_PACK: run_blocks(KERNEL_PACK, args, first, end); break;
  case KERNEL_PACK_AND_ZERO: run_blocks(KERNEL_PACK_AND_ZERO, args, first, end); break;
  case KERNEL_ZERO: run_blocks(KERNEL_ZERO, args, first, end); break;
  case KERNEL_PACK_WEIGHTS: run_blocks(KERNEL_PACK_WEIGHTS, args, first, end); break;
  case KERNEL_UNPACK_WEIGHTS: run_blocks(KERNEL_UNPACK_WEIGHTS, args, first, end); break;
  case KERNEL_CHECKSUM:
  case KERNEL_CHECKSUM_GRADIENTS: add_checksum(args); break;
  case KERNEL_REFRESH_MASTERS: refresh_masters(args); break;
  case KERNEL_APPLY_DIRECTION: apply_direction(args, first, end); break;
  case KERNEL_CLIP: clip_model(args); break;
  case KERNEL_TRUST_RATIOS:
    for (size_t i = 0; i < args->tables->tensor_count; i++) set_adapted_lr(args->tables, i);
    break;
  }
  /* Streaming stores are not ordered by the release that tells other ranks about them. */
  if (args->streaming) stream_fence();
}
