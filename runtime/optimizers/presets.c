#include "runtime/optimizers/presets.h"

#include "core/names.h"
#include "core/util.h"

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
