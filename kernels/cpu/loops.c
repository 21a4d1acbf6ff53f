/* The CPU's loops around the formulas. This file is compiled once for each instruction set. */
#include "kernels/cpu/loops.h"

#include "kernels/cpu/block.h"

/* ---- Runs of blocks. */

/* More than two 16-bit sources are first summed into float32, and so are of two types. */
KERNEL_INLINE int variant_for(kernel_op op, const kernel_job *job) {
  halay_dtype type = job->tensor_type;
  if (job->measures || (job->destination_count > 0 && job->destination_type != type))
    return GENERAL;
  if (type == HALAY_F32)
    return job->source_count == 0 || job->source_type == type ? HALAY_F32 : GENERAL;
  bool has_own_type =
      job->source_type == type && (job->source_count == 1 || job->source_count == 2);
  return has_own_type || !reads_sources(op) ? (int)type : GENERAL;
}

KERNEL_INLINE void run_variant(kernel_op op, int variant, const kernel_job *job, size_t first,
                               size_t end) {
  for (size_t block = first; block < end; block++)
    run_block(op, variant, job, &job->tables->blocks[block]);
}

KERNEL_INLINE void run_blocks(kernel_op op, const kernel_job *job, size_t first, size_t end) {
  int variant = variant_for(op, job);
  bool is_hot = LANES > 1 && (optimizes(op) || op == KERNEL_SUM_NORM);
  if (variant == HALAY_F32)
    run_variant(op, HALAY_F32, job, first, end);
  else if (is_hot && variant == HALAY_F16)
    run_variant(op, HALAY_F16, job, first, end);
  else if (is_hot && variant == HALAY_BF16)
    run_variant(op, HALAY_BF16, job, first, end);
  else
    run_variant(op, GENERAL, job, first, end);
}

/* As floats, with room for a whole last vector. */
KERNEL_INLINE void widen_weights(const kernel_job *job, const kernel_block *block, float *to) {
  const kernel_tensor *tensor = &job->tables->tensors[block->tensor];
  operand weights = operand_at(tensor->weights, job->tensor_type, block->flat - tensor->flat);
  size_t i = 0;
  for (; i + LANES <= block->length; i += LANES) store_all(to + i, load(weights, i, LANES));
  if (i < block->length) store_all(to + i, load(weights, i, block->length - i));
}

static void add_checksum(const kernel_job *job) {
  const kernel_block *blocks = job->tables->blocks;
  uint32_t sum = 0;
  alignas(64) union {
    float values[BLOCK_LENGTH];
    uint32_t bits[BLOCK_LENGTH];
  } weights = {0};
  for (const kernel_block *block = blocks + job->first_block; block < blocks + job->end_block;
       block++) {
    widen_weights(job, block, weights.values);
    for (uint32_t i = 0; i < block->length; i++)
      sum += checksum_term(weights.bits[i], (uint32_t)block->flat + i);
  }
  __atomic_fetch_add(&job->tables->scalars->checksum, sum, __ATOMIC_RELAXED);
}

static void follow_weights(const kernel_job *job) {
  const kernel_block *blocks = job->tables->blocks;
  alignas(64) float weights[BLOCK_LENGTH] = {0};
  alignas(64) float rounded[BLOCK_LENGTH] = {0};
  alignas(64) float narrowed[BLOCK_LENGTH] = {0};
  for (const kernel_block *block = blocks + job->first_block; block < blocks + job->end_block;
       block++) {
    float *master = job->tables->tensors[block->tensor].master;
    if (!master) continue;
    master += block->state;
    widen_weights(job, block, weights);
    copy_out(operand_at(narrowed, job->tensor_type, 0), floats_at(master, 0), block->length, false);
    copy_out(floats_at(rounded, 0), operand_at(narrowed, job->tensor_type, 0), block->length,
             false);
    for (size_t i = 0; i < block->length; i++)
      master[i] = rounded[i] == weights[i] ? master[i] : weights[i];
  }
}

static bool probe_finds_a_write(const kernel_job *job) {
  enum { BLOCKS_AHEAD = 16 };
  const kernel_block *blocks = job->tables->blocks;
  halay_dtype type = job->tensor_type == HALAY_F16 ? HALAY_F16 : HALAY_BF16;
  bool differs = false;
  for (size_t index = job->first_block; index < job->end_block; index++) {
    const kernel_block *block = &blocks[min_size(index + BLOCKS_AHEAD, job->end_block - 1)];
    const kernel_tensor *tensor = &job->tables->tensors[block->tensor];
    fetch(floats_at(tensor->master, block->state), 0);
    fetch(operand_at(tensor->weights, type, block->flat - tensor->flat), 0);

    block = &blocks[index];
    tensor = &job->tables->tensors[block->tensor];
    size_t length = min_size(block->length, PROBE_LENGTH);
    uint16_t rounded[PROBE_LENGTH] = {0};
    copy_out(operand_at(rounded, type, 0), floats_at(tensor->master, block->state), length, false);
    const uint16_t *weights = (const uint16_t *)tensor->weights + (block->flat - tensor->flat);
    differs |= memcmp(rounded, weights, length * sizeof *weights) != 0;
  }
  return differs;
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
    if (!job->has_dynamic_scale && !isfinite(term.direction))
      record_non_finite(job->tables, &job->tables->scalars->non_finite.dropped, tensor);
  }
  clip(job->tables->scalars, fold_terms(&sums), job->max_grad_norm, job->has_dynamic_scale);
}

static void lamb_apply(const kernel_job *job, size_t first, size_t end) {
  run_blocks(KERNEL_LAMB_APPLY, job, first, end);
}

static void lamb_moments(const kernel_job *job) {
  const kernel_tables *tables = job->tables;
  for (size_t block = job->first_block; block < job->end_block; block++) {
    run_blocks(KERNEL_LAMB_MOMENTS, job, block, block + 1);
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
  case KERNEL_CHECKSUM: add_checksum(job); break;
  case KERNEL_FOLLOW_WEIGHTS: follow_weights(job); break;
  case KERNEL_PROBE_WEIGHTS:
    if (probe_finds_a_write(job)) follow_weights(job);
    break;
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
