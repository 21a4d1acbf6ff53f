#include "runtime/optimizers/algorithm.h"

#include "core/names.h"
#include "core/util.h"

#include <float.h>
#include <halay/optimizer.h>
#include <stdio.h>
#include <string.h>

const char *not_negative(double value) {
  if (!(value >= 0 && isfinite(value))) return "finite and not negative";
  return value <= FLT_MAX ? NULL : "within float32's range";
}

const char *below_one(double value) {
  return value >= 0 && value < 1 ? NULL : "at least 0 and below 1";
}

const char *up_to_one(double value) { return value >= 0 && value <= 1 ? NULL : "from 0 to 1"; }
const char *zero_or_one(double value) { return value == 0 || value == 1 ? NULL : "0 or 1"; }

bool hyper_exists(const algorithm_descriptor *self, const char *name) {
  for (size_t i = 0; name && i < MAX_HYPERS && self->hypers[i].name; i++)
    if (strcmp(self->hypers[i].name, name) == 0) return true;
  return false;
}

halay_status hyper_find(const algorithm_descriptor *self, const char *name, size_t *index) {
  const char *names[MAX_HYPERS];
  for (size_t i = 0; i < MAX_HYPERS; i++) names[i] = self->hypers[i].name;
  char what[64];
  snprintf(what, sizeof what, "%s hyperparameter", self->name);
  return names_find(what, name, names, MAX_HYPERS, index);
}

halay_status hyper_check_value(const algorithm_descriptor *self, size_t index, double value) {
  const char *expected = self->hypers[index].check(value);
  if (!expected) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be %s", self->hypers[index].name, value,
              expected);
}

halay_status hyper_check_together(const algorithm_descriptor *self, const double *hypers,
                                  size_t group) {
  for (size_t i = 0; i < MAX_HYPERS; i++)
    if (isnan(hypers[i]))
      return FAIL(HALAY_ERROR_ARGUMENT, "group %zu: this preset has no default %s; set one", group,
                  self->hypers[i].name);
  const char *conflict = self->check_together ? self->check_together(hypers) : NULL;
  return conflict ? FAIL(HALAY_ERROR_ARGUMENT, "group %zu: %s", group, conflict) : HALAY_OK;
}

#define DECLARE_PRESETS(name, op, traits) extern const preset name##_presets[];
#define LIST_PRESETS(name, op, traits) name##_presets,

FOR_EACH_OPTIMIZER(DECLARE_PRESETS)

halay_status preset_find(const char *name, const preset **found) {
  static const preset *const lists[] = {FOR_EACH_OPTIMIZER(LIST_PRESETS)};
  enum { MAX_PRESETS = 64 };
  const preset *presets[MAX_PRESETS];
  const char *names[MAX_PRESETS];
  size_t count = 0;
  for (size_t i = 0; i < LENGTH(lists); i++)
    for (const preset *one = lists[i]; one->name && count < MAX_PRESETS; one++) {
      presets[count] = one;
      names[count++] = one->name;
    }
  size_t index = 0;
  TRY(names_find("optimizer", name, names, count, &index));
  *found = presets[index];
  return HALAY_OK;
}

halay_status halay_preset_get(const char *preset_name, const char *name, double *value) {
  REQUIRE(preset_name);
  REQUIRE(value);
  const preset *found = NULL;
  size_t which = 0;
  TRY(preset_find(preset_name, &found));
  TRY(hyper_find(found->algorithm, name, &which));
  *value = found->hypers[which];
  return HALAY_OK;
}
