#include "tests/support/one_tensor.h"

#include "core/util.h"
#include "tests/support/noise.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void one_tensor_reset(one_tensor *self, size_t length, int sources, uint64_t seed) {
  memset(self, 0, sizeof *self);
  for (uint64_t array = 0; array < ARRAY_COUNT; array++)
    noise_fill(self->arrays[array], ARRAY_LENGTH, seed * ARRAY_COUNT + array);
  for (size_t i = 0; i < ARRAY_LENGTH; i++)
    self->arrays[ARRAY_V][i] = fabsf(self->arrays[ARRAY_V][i]);
  self->w = self->arrays[ARRAY_W] + 1;
  self->grad = self->arrays[ARRAY_GRAD] + 3;
  for (int i = 1; i < MAX_SOURCES; i++) self->sources[i] = self->arrays[ARRAY_SOURCES + i];
  for (int i = 0; i < MAX_DESTINATIONS; i++)
    self->destinations[i] = self->arrays[ARRAY_DESTINATIONS + i];
  uint32_t blocks = 0;
  for (size_t at = 0; at < length; at += BLOCK_LENGTH, blocks++)
    self->blocks[blocks] = (kernel_block){.flat = at,
                                          .state = at,
                                          .norm_index = blocks,
                                          .length = (uint32_t)min_size(BLOCK_LENGTH, length - at)};
  self->tensor = (kernel_tensor){.weights = self->w,
                                 .grad = self->grad,
                                 .m = self->arrays[ARRAY_M],
                                 .v = self->arrays[ARRAY_V],
                                 .block_count = blocks,
                                 .is_held = true};
  self->scalars.unscale = self->scalars.grad_scale = 1;
  self->tables = (kernel_tables){self->blocks,
                                 &self->tensor,
                                 1,
                                 &self->coefficients,
                                 &self->update,
                                 self->norms,
                                 .scalars = &self->scalars};
  self->args = (kernel_args){.tables = &self->tables,
                             .end_block = blocks,
                             .sources = self->sources,
                             .source_count = sources,
                             .destinations = self->destinations};
}

void one_tensor_run(one_tensor *self, backend *kernels, kernel_op op) {
  self->args.op = op;
  if (kernels->launch(kernels, &self->args, NULL) != HALAY_OK) abort();
}

kernel_coefficients random_coefficients(uint64_t *seed) {
  kernel_coefficients coefficients = {0};
  float *const numbers[] = {
      &coefficients.l2,         &coefficients.m_keep,       &coefficients.m_gain,
      &coefficients.v_keep,     &coefficients.v_gain,       &coefficients.m_debias,
      &coefficients.v_debias,   &coefficients.decay,        &coefficients.lr,
      &coefficients.look_ahead, &coefficients.applied_decay};
  bool *const flags[] = {&coefficients.adapt, &coefficients.apply_fp16, &coefficients.nesterov,
                         &coefficients.has_momentum};
  for (size_t i = 0; i < LENGTH(numbers); i++) *numbers[i] = fabsf(random_signed(seed));
  for (size_t i = 0; i < LENGTH(flags); i++) *flags[i] = noise_below(seed, 2);
  coefficients.eps = noise_below(seed, 2) ? 1e-6F : 0;
  coefficients.max_weight_norm = noise_below(seed, 2) ? INFINITY : 3;
  coefficients.max_ratio = noise_below(seed, 2) ? INFINITY : 1;
  return coefficients;
}
