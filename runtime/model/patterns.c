#include "runtime/model/patterns.h"

#include "core/names.h"
#include "core/util.h"
#include "runtime/model/regex.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct pattern {
  regex_t compiled;
  char text[HALAY_MAX_NAME_BYTES + 1];
  bool has_matched, has_warned;
} pattern;

/* ---- Matching. */

/* TensorFlow's ":0" at the end of a name is ignored. */
static bool matches(const regex_t *compiled, const char *name) {
  char bare[HALAY_MAX_NAME_BYTES + 1];
  snprintf(bare, sizeof bare, "%s", name);
  char *colon = strrchr(bare, ':');
  if (colon && colon[1] && colon[1 + strspn(colon + 1, "0123456789")] == '\0') *colon = '\0';
  return regexec(compiled, bare, 0, NULL, 0) == 0;
}

static bool list_matches(const pattern_list *self, const char *name) {
  for (size_t i = 0; i < self->count; i++)
    if (matches(&self->items[i].compiled, name)) return true;
  return false;
}

void patterns_apply(halay_param *param) {
  halay_optimizer *optimizer = param->optimizer;
  param->no_decay = list_matches(&optimizer->model.no_decay, param->name);
  param->no_adapt = list_matches(&optimizer->model.no_adapt, param->name);
  optimizer->model.assignment_digest = 0;
}

/* ---- Patterns that match nothing. */

static bool matches_nothing(const pattern_list *self, const pattern *one,
                            const halay_optimizer *optimizer) {
  if (one->has_matched) return false;
  for (size_t i = self->checked_tensors; i < optimizer->model.trained.count; i++)
    if (matches(&one->compiled, trained_at(optimizer, i)->name)) return false;
  return true;
}

static const char *origin_note(const pattern_list *self) {
  return self->is_from_preset ? "; it is the preset's, so give a list of your own" : "";
}

/* A tensor that another pattern matches causes no error, so a list may have both spellings. */
static halay_status check_case(const pattern_list *self, const halay_optimizer *optimizer) {
  for (size_t which = 0; which < self->count; which++) {
    const pattern *one = &self->items[which];
    if (!matches_nothing(self, one, optimizer)) continue;
    regex_t any_case;
    TRY(regex_compile(&any_case, one->text, REG_ICASE));
    const char *missed = NULL;
    for (size_t i = self->checked_tensors; i < optimizer->model.trained.count && !missed; i++) {
      const char *name = trained_at(optimizer, i)->name;
      if (matches(&any_case, name) && !list_matches(self, name)) missed = name;
    }
    regfree(&any_case);
    if (missed)
      return FAIL(
          HALAY_ERROR_ARGUMENT,
          "the %s pattern '%s' matches no tensor, but would match '%s' if case were ignored%s",
          self->name, one->text, missed, origin_note(self));
  }
  return HALAY_OK;
}

halay_status patterns_check_case(const halay_optimizer *optimizer) {
  TRY(check_case(&optimizer->model.no_decay, optimizer));
  return check_case(&optimizer->model.no_adapt, optimizer);
}

static void warn_of_unmatched(pattern_list *self, const halay_optimizer *optimizer) {
  for (size_t i = 0; i < self->count; i++) {
    pattern *one = &self->items[i];
    one->has_matched = !matches_nothing(self, one, optimizer);
    if (one->has_matched || one->has_warned) continue;
    one->has_warned = true;
    LOG_ONCE(optimizer->context, HALAY_LOG_WARNING, "the %s pattern '%s' matches no tensor%s",
             self->name, one->text, origin_note(self));
  }
  self->checked_tensors = optimizer->model.trained.count;
}

void patterns_warn_of_unmatched(halay_optimizer *optimizer) {
  warn_of_unmatched(&optimizer->model.no_decay, optimizer);
  warn_of_unmatched(&optimizer->model.no_adapt, optimizer);
}

/* ---- Setting the lists. */

/* `self` is empty. The caller clears it, on failure too. */
static halay_status fill(pattern_list *self, const char *const *texts, size_t count) {
  self->items = count ? calloc(count, sizeof *self->items) : NULL;
  if (count && !self->items) return OUT_OF_MEMORY("name patterns");
  for (; self->count < count; self->count++) {
    pattern *one = &self->items[self->count];
    const char *text = texts[self->count];
    if (!text) return FAIL(HALAY_ERROR_ARGUMENT, "pattern %zu is NULL", self->count);
    TRY(regex_compile(&one->compiled, text, 0));
    snprintf(one->text, sizeof one->text, "%s", text);
  }
  return HALAY_OK;
}

void patterns_clear(pattern_list *self) {
  for (size_t i = 0; i < self->count; i++) regfree(&self->items[i].compiled);
  free(self->items);
  *self = (pattern_list){0};
}

static halay_status use_preset(pattern_list *self, const char *name, const char *const *texts) {
  size_t count = 0;
  while (texts && texts[count]) count++;
  *self = (pattern_list){.name = name, .is_from_preset = true};
  return fill(self, texts, count);
}

halay_status patterns_init(halay_optimizer *optimizer, const preset *defaults) {
  TRY(use_preset(&optimizer->model.no_decay, "no_decay", defaults->no_decay));
  return use_preset(&optimizer->model.no_adapt, "no_adapt", defaults->no_adapt);
}

halay_status halay_optimizer_set_patterns(halay_optimizer *optimizer, const char *list_name,
                                          const char *const *patterns, size_t count) {
  REQUIRE(optimizer);
  if (count > 0) REQUIRE(patterns);
  const char *const names[] = {"no_decay",
                               some_algorithm_has_trust_ratios(optimizer) ? "no_adapt" : NULL};
  size_t which = 0;
  TRY(names_find("pattern list", list_name, names, LENGTH(names), &which));
  pattern_list *current = which == 0 ? &optimizer->model.no_decay : &optimizer->model.no_adapt;
  pattern_list fresh = {.name = names[which]};
  halay_status status = fill(&fresh, patterns, count);
  /* After a commit the check is made at once, since no further commit may follow. */
  if (status == HALAY_OK && optimizer->layout.sections.count > 0)
    status = check_case(&fresh, optimizer);
  patterns_clear(status == HALAY_OK ? current : &fresh);
  TRY(status);
  *current = fresh;
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    patterns_apply(trained_at(optimizer, i));
  if (is_all_committed(optimizer)) warn_of_unmatched(current, optimizer);
  return HALAY_OK;
}
