#include "tests/support/kernel_rig.h"

#include "core/util.h"
#include "tests/support/noise.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void rig_reset(kernel_rig *self, size_t length, int sources, uint64_t seed) {
  memset(self, 0, sizeof *self);
  for (uint64_t row = 0; row < RIG_ROWS; row++)
    noise_fill(self->rows[row], RIG_ROW, seed * RIG_ROWS + row);
  for (size_t i = 0; i < RIG_ROW; i++) self->rows[ROW_V][i] = fabsf(self->rows[ROW_V][i]);
  self->w = self->rows[ROW_W] + 1;
  self->grad = self->rows[ROW_GRAD] + 3;
  for (int i = 1; i < RIG_SOURCES; i++) self->sources[i] = self->rows[ROW_SOURCES + i];
  for (int i = 0; i < RIG_DESTINATIONS; i++)
    self->destinations[i] = self->rows[ROW_DESTINATIONS + i];
  uint32_t blocks = 0;
  for (size_t at = 0; at < length; at += BLOCK_LENGTH, blocks++)
    self->blocks[blocks] = (kernel_block){.flat = at,
                                          .state = at,
                                          .norm_slot = blocks,
                                          .length = (uint32_t)min_size(BLOCK_LENGTH, length - at)};
  self->tensor = (kernel_tensor){.weights = self->w,
                                 .grad = self->grad,
                                 .m = self->rows[ROW_M],
                                 .v = self->rows[ROW_V],
                                 .block_count = blocks,
                                 .is_held = true};
  self->scalars.unscale = self->scalars.grad_scale = 1;
  self->tables =
      (kernel_tables){self->blocks, &self->tensor,  1,   &self->rule, &self->update, self->norms,
                      NULL,         &self->scalars, NULL};
  self->args = (kernel_args){.tables = &self->tables,
                             .end_block = blocks,
                             .sources = self->sources,
                             .source_count = sources,
                             .destinations = self->destinations};
}

void rig_run(kernel_rig *self, backend *runner, kernel_op op) {
  self->args.op = op;
  if (runner->launch(runner, &self->args, NULL) != HALAY_OK) abort();
}

kernel_coefficients random_rule(uint64_t *seed) {
  kernel_coefficients rule = {0};
  float *const numbers[] = {&rule.l2,     &rule.m_keep,    &rule.m_gain,   &rule.v_keep,
                            &rule.v_gain, &rule.m_debias,  &rule.v_debias, &rule.decay,
                            &rule.lr,     &rule.look_ahead};
  bool *const flags[] = {&rule.adapt, &rule.apply_fp16, &rule.nesterov, &rule.has_momentum};
  for (size_t i = 0; i < LENGTH(numbers); i++) *numbers[i] = fabsf(random_signed(seed));
  for (size_t i = 0; i < LENGTH(flags); i++) *flags[i] = noise_below(seed, 2);
  rule.eps = noise_below(seed, 2) ? 1e-6F : 0;
  rule.max_weight_norm = noise_below(seed, 2) ? INFINITY : 3;
  rule.max_ratio = noise_below(seed, 2) ? INFINITY : 1;
  return rule;
}
