/* Coefficients are formed in double and rounded once. docs/numerics.md has the formulas. */
#include "runtime/step/coefficients.h"

#include <math.h>
#include <string.h>

double group_momentum(const halay_group *group) {
  const group_values *values = &group->values;
  double momentum = values->hypers[HYPER_MOMENTUM];
  if (values->lr_before_change <= 0) return momentum;
  return momentum * values->hypers[HYPER_LR] / values->lr_before_change;
}

static kernel_coefficients adam_moments(const double *hypers, int64_t update, bool debias) {
  double beta1 = hypers[HYPER_BETA1];
  double beta2 = hypers[HYPER_BETA2];
  double c1 = debias ? 1 - pow(beta1, (double)update) : 1;
  double c2 = debias ? 1 - pow(beta2, (double)update) : 1;
  return (kernel_coefficients){
      .m_keep = (float)beta1,
      .m_gain = (float)(1 - beta1),
      .v_keep = (float)beta2,
      .v_gain = (float)(1 - beta2),
      .m_debias = (float)(1 / c1),
      .v_debias = (float)(1 / sqrt(c2)),
      .eps = (float)(hypers[HYPER_EPS] / (hypers[HYPER_EPS_HAT] ? sqrt(c2) : 1)),
      .lr = (float)hypers[HYPER_LR]};
}

static kernel_coefficients adamw_rule(const double *hypers, int64_t update, double decay) {
  kernel_coefficients rule = adam_moments(hypers, update, true);
  rule.decay = (float)(hypers[HYPER_DECAY_TIMES_LR] ? decay * hypers[HYPER_LR] : decay);
  return rule;
}

static kernel_coefficients lamb_rule(const double *hypers, int64_t update, double decay,
                                     bool no_adapt) {
  kernel_coefficients rule = adam_moments(hypers, update, hypers[HYPER_DEBIAS] != 0);
  if (!hypers[HYPER_GRAD_AVERAGING]) rule.m_gain = 1;
  if (hypers[HYPER_L2_DECAY])
    rule.l2 = (float)decay;
  else
    rule.decay = (float)decay;
  rule.adapt = !no_adapt && (hypers[HYPER_ALWAYS_ADAPT] || decay != 0);
  rule.max_weight_norm =
      hypers[HYPER_WEIGHT_NORM_CLIP] > 0 ? (float)hypers[HYPER_WEIGHT_NORM_CLIP] : INFINITY;
  rule.max_ratio = hypers[HYPER_TRUST_CLIP] ? 1 : INFINITY;
  rule.apply_fp16 = hypers[HYPER_APPLY_FP16] != 0;
  return rule;
}

static kernel_coefficients sgd_rule(const halay_group *group, int64_t update, double decay) {
  const double *hypers = group->values.hypers;
  float momentum = (float)group_momentum(group);
  kernel_coefficients rule = {.l2 = (float)decay,
                              .m_keep = momentum,
                              .m_gain = (float)(1 - hypers[HYPER_DAMPENING]),
                              .look_ahead = momentum,
                              .lr = (float)hypers[HYPER_LR],
                              .nesterov = hypers[HYPER_NESTEROV] != 0,
                              .has_momentum = hypers[HYPER_MOMENTUM] > 0};
  if (group->optimizer->algorithm == KERAS_SGD) {
    rule.m_gain = -rule.lr;
    rule.lr = -1;
  } else if (update == 1 || !rule.has_momentum) {
    rule.m_keep = 0;
    rule.m_gain = 1;
  }
  return rule;
}

static kernel_coefficients rule_for(const halay_param *param) {
  const double *hypers = param->group->values.hypers;
  double decay = param->no_decay ? 0 : hypers[HYPER_WEIGHT_DECAY];
  switch (param->optimizer->algorithm) {
  case ADAMW: return adamw_rule(hypers, param->update_count, decay);
  case LAMB: return lamb_rule(hypers, param->update_count, decay, param->no_adapt);
  default: return sgd_rule(param->group, param->update_count, decay);
  }
}

void coefficients_fill(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  for (size_t i = 0; i < optimizer->groups.count; i++)
    memset(group_at(optimizer, i)->latest_rules, 0, sizeof group_at(optimizer, i)->latest_rules);
  work->coefficient_count = 0;
  for (size_t tensor = 0; tensor < optimizer->trained.count; tensor++) {
    work->tables.updates[tensor].coefficients_index = NOT_UPDATED;
    halay_param *param = trained_at(optimizer, tensor);
    param->recent_updates = param->recent_updates << 1 | (work->is_active[tensor] != 0);
    if (!work->is_active[tensor]) continue;
    shared_rule *latest = &param->group->latest_rules[param->no_decay][param->no_adapt];
    if (latest->update != ++param->update_count) {
      work->tables.coefficients[work->coefficient_count] = rule_for(param);
      *latest = (shared_rule){param->update_count, (uint32_t)work->coefficient_count++};
    }
    work->tables.updates[tensor].coefficients_index = latest->rule;
  }
}
