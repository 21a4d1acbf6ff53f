/* Momentum, orthogonalized for each matrix (Jordan et al., 2024), as in torch.optim.Muon. */
#include "runtime/optimizers/algorithm.h"

enum { MOMENTUM = FIRST_OWN_HYPER, NESTEROV, NS_A, NS_B, NS_C, NS_STEPS, NS_BITS, EPS, ADJUST_LR };
enum { ORIGINAL, MATCH_RMS_ADAMW, SPECTRAL_UNCLAMPED };

static const char *any_float32(double value) {
  return not_negative(fabs(value)) ? "a finite float32" : NULL;
}

static const char *step_count(double value) {
  return value >= 0 && value < 100 && value == floor(value) ? NULL : "a whole number from 0 to 99";
}

static const char *bit_count(double value) {
  return value == 0 || value == 16 || value == 32 ? NULL : "16, 32, or 0 for the faster one";
}

static const char *adjustment(double value) {
  return value == ORIGINAL || value == MATCH_RMS_ADAMW || value == SPECTRAL_UNCLAMPED ? NULL
                                                                                      : "0, 1 or 2";
}

static kernel_coefficients coefficients(update_inputs in) {
  const double *hypers = in.group->hypers;
  return (kernel_coefficients){.m_keep = (float)hypers[MOMENTUM],
                               .m_gain = (float)(1 - hypers[MOMENTUM]),
                               .nesterov = hypers[NESTEROV] != 0,
                               .applied_decay = (float)(hypers[HYPER_LR] * in.weight_decay),
                               .lr = (float)hypers[HYPER_LR]};
}

static double shape_factor(double adjust_lr, double rows, double columns) {
  if (adjust_lr == MATCH_RMS_ADAMW) return 0.2 * sqrt(fmax(rows, columns));
  return sqrt(adjust_lr == ORIGINAL ? fmax(1, rows / columns) : rows / columns);
}

static newton_schulz_settings matrix_settings(const group_values *group, int rows, int columns) {
  const double *hypers = group->hypers;
  return (newton_schulz_settings){.a = (float)hypers[NS_A],
                                  .b = (float)hypers[NS_B],
                                  .c = (float)hypers[NS_C],
                                  .steps = (int)hypers[NS_STEPS],
                                  .eps = hypers[EPS],
                                  .scale = shape_factor(hypers[ADJUST_LR], rows, columns),
                                  .bits = (int)hypers[NS_BITS]};
}

static const algorithm_descriptor muon = {
    .name = "Muon",
    .checkpoint_name = "muon",
    .hypers = {COMMON_HYPERS,
               {"momentum", not_negative},
               {"nesterov", zero_or_one},
               {"ns_a", any_float32},
               {"ns_b", any_float32},
               {"ns_c", any_float32},
               {"ns_steps", step_count},
               {"ns_bits", bit_count},
               {"eps", not_negative},
               {"adjust_lr", adjustment}},
    .state_slots = {[SLOT_M] = "m"},
    .phases = {{PASS, KERNEL_MUON}, {.kind = MATRIX_PHASE}, {PASS, KERNEL_APPLY_DIRECTION}},
    .phase_count = 3,
    .coefficients = coefficients,
    .matrix_settings = matrix_settings};

static const double pytorch[MAX_HYPERS] = {[HYPER_LR] = 1e-3, [HYPER_WEIGHT_DECAY] = 0.1,
                                           [MOMENTUM] = 0.95, [NESTEROV] = 1,
                                           [NS_A] = 3.4445,   [NS_B] = -4.775,
                                           [NS_C] = 2.0315,   [NS_STEPS] = 5,
                                           [EPS] = 1e-7};

const preset muon_presets[] = {
    {"muon", &muon, .hypers = pytorch}, {"pytorch/muon", &muon, .hypers = pytorch}, {0}};
