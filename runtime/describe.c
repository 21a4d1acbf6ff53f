#include "runtime/describe.h"

#include "core/dtype.h"
#include "core/hash.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NUMBER_BYTES = 32 };

static void describe_param(const halay_param *param, facts *out) {
  static const char *const kinds[] = {
      [PARAM_OWNED] = "tensor", [PARAM_ADOPTED] = "adopted tensor", [PARAM_VARIABLE] = "variable"};
  char shape[HALAY_MAX_DIMS * 24] = "";
  for (int axis = 0; axis < param->ndim; axis++) {
    size_t used = strlen(shape);
    snprintf(shape + used, sizeof shape - used, "%s%" PRId64, axis ? ", " : "", param->shape[axis]);
  }
  facts_add(out, "%s '%s' as %s [%s]", kinds[param->kind], param->name, dtype_name(param->dtype),
            shape);
}

void describe_model(const void *argument, facts *out) {
  const halay_optimizer *optimizer = argument;
  facts_add(out, "the optimizer %s", algorithm_name(optimizer->algorithm));
  facts_add(out, "the strategy %s", optimizer->replicated ? "replicated" : "sharded");
  facts_add(out, "reproducible %s", optimizer->reproducible ? "on" : "off");
  facts_add(out, "bucket_bytes = %zu", optimizer->bucket_bytes);
  facts_add(out, "%zu group(s)", optimizer->groups.count);
  for (size_t i = 0; i < optimizer->params.count; i++)
    describe_param(optimizer->params.items[i], out);
  facts_add(out, "no further tensor");
}

/* Short where that loses nothing: two values that differ must read differently. */
static const char *exactly(double value, char text[NUMBER_BYTES]) {
  snprintf(text, NUMBER_BYTES, "%.15g", value);
  if (strtod(text, NULL) != value) snprintf(text, NUMBER_BYTES, "%.17g", value);
  return text;
}

static void describe_group(const halay_group *group, facts *out) {
  char text[NUMBER_BYTES];
  for (hyper which = 0; which < HYPER_COUNT; which++) {
    const char *name = hyper_name(group->optimizer->algorithm, which);
    if (name)
      facts_add(out, "%s = %s in group %zu", name, exactly(group->values.hypers[which], text),
                group->index);
  }
  if (group->values.lr_before_change == NO_CORRECTION)
    facts_add(out, "no momentum correction in group %zu", group->index);
  else
    facts_add(out, "a momentum correction from lr = %s in group %zu",
              exactly(group->values.lr_before_change, text), group->index);
}

void describe_hyperparameters(const void *argument, facts *out) {
  const halay_optimizer *optimizer = argument;
  facts_add(out, "%zu group(s)", optimizer->groups.count);
  for (size_t i = 0; i < optimizer->groups.count; i++) describe_group(group_at(optimizer, i), out);
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    facts_add(out, "tensor '%s' in group %zu%s%s", param->name, param->group->index,
              param->no_decay ? " and matching no_decay" : "",
              param->no_adapt ? " and matching no_adapt" : "");
  }
}

static uint64_t hash_roles(const halay_optimizer *optimizer) {
  uint64_t digest = 0;
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    size_t role[] = {param->group->index, param->no_decay, param->no_adapt};
    digest = hash_bytes(role, sizeof role, digest);
  }
  return digest | 1;
}

uint64_t hyperparameters_digest(halay_optimizer *optimizer) {
  if (optimizer->roles_digest == 0) optimizer->roles_digest = hash_roles(optimizer);
  uint64_t digest = optimizer->roles_digest;
  for (size_t i = 0; i < optimizer->groups.count; i++)
    digest = hash_bytes(&group_at(optimizer, i)->values, sizeof(group_values), digest);
  return digest | 1;
}
