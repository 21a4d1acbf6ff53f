/* Tensors' names: the patterns that pick them, and how messages show them. */
#include "tests/support/job.h"

#include <stdio.h>

static char logged[1024];
static halay_context *watched;

#define BAD(call, text) FAILS(call, HALAY_ERROR_ARGUMENT, text)
#define SET(optimizer, list, ...)                                                                  \
  halay_optimizer_set_patterns(optimizer, list, (const char *[]){__VA_ARGS__},                     \
                               COUNT(((const char *[]){__VA_ARGS__})))

static void keep_warning(void *user, halay_log_level level, const char *message) {
  (void)user;
  if (level == HALAY_LOG_WARNING)
    snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s|", message);
}

static void assert_warnings(const char *expected) {
  assert_string_equal(logged, rank == 0 ? expected : "");
  logged[0] = '\0';
}

static int set_up(void **state) {
  (void)state;
  halay_status status =
      halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .log = keep_warning}, &watched);
  logged[0] = '\0';
  return status;
}

static int tear_down(void **state) {
  (void)state;
  return halay_shutdown(watched);
}

static void add(halay_optimizer *optimizer, const char *name) {
  OK(halay_optimizer_add(optimizer, name, HALAY_F32, NULL, 0, NULL));
}

static halay_optimizer *uncommitted(const char *preset) {
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(watched, preset, NULL, &optimizer));
  add(optimizer, "LayerNorm.weight");
  add(optimizer, "fc.bias");
  return optimizer;
}

TEST(a_pattern_in_the_wrong_case_is_refused_at_the_commit) {
  static const char *const lists[] = {"no_decay", "no_adapt"};
  for (size_t i = 0; i < COUNT(lists); i++) {
    halay_optimizer *optimizer = uncommitted("lamb");
    OK(SET(optimizer, lists[i], "layernorm", "bias"));
    BAD(halay_optimizer_commit(optimizer), "pattern 'layernorm'*'LayerNorm.weight' if case");
    assert_non_null(strstr(halay_last_error(), lists[i]));
    OK(SET(optimizer, lists[i], "LayerNorm", "bias"));
    OK(halay_optimizer_commit(optimizer));
    assert_warnings("");
  }
}

TEST(after_the_commit_a_bad_pattern_is_refused_at_once_and_the_old_list_stays) {
  halay_optimizer *optimizer = uncommitted("adamw");
  OK(SET(optimizer, "no_decay", "LayerNorm"));
  OK(halay_optimizer_commit(optimizer));
  BAD(SET(optimizer, "no_decay", "layernorm", "bias"), "if case were ignored");
  *weights_of(optimizer, "LayerNorm.weight") = *weights_of(optimizer, "fc.bias") = 1;
  OK(halay_step(optimizer, NULL));
  assert_true(*weights_of(optimizer, "LayerNorm.weight") == 1);
  assert_true(*weights_of(optimizer, "fc.bias") < 1);
}

TEST(each_pattern_that_matches_nothing_gets_one_warning) {
  halay_optimizer *optimizer = uncommitted("adamw");
  OK(SET(optimizer, "no_decay", "LayerNorm", "layernorm", "bias", "embed"));
  OK(halay_optimizer_commit(optimizer));
  assert_warnings("the no_decay pattern 'layernorm' matches no tensor|"
                  "the no_decay pattern 'embed' matches no tensor|");
  add(optimizer, "Embed");
  BAD(halay_optimizer_commit(optimizer), "pattern 'embed'*'Embed'");
  OK(halay_optimizer_roll_back(optimizer));
  add(optimizer, "other");
  OK(halay_optimizer_commit(optimizer));
  assert_warnings("");
  OK(SET(optimizer, "no_decay", "bias", "gamma"));
  assert_warnings("the no_decay pattern 'gamma' matches no tensor|");
}

TEST(a_presets_patterns_are_checked_too) {
  halay_optimizer *optimizer = uncommitted("graphcore-bert/LAMB");
  add(optimizer, "norm/beta");
  OK(halay_optimizer_commit(optimizer));
  assert_warnings("the no_adapt pattern 'gamma' matches no tensor; it is the preset's, so give "
                  "a list of your own|");
  add(optimizer, "norm/Gamma");
  BAD(halay_optimizer_commit(optimizer), "'norm/Gamma'*the preset's");
}

TEST(a_costly_or_misleading_pattern_is_refused) {
  halay_optimizer *optimizer = uncommitted("adamw");
  static const char *const costly[] = {"a{2049}",
                                       "a{50}{50}",
                                       "([)]{50}){50,}",
                                       "(a{,50}|b){0,50}",
                                       "(a{2000}){0}b{2000}",
                                       "a++++++++++++",
                                       "((a?|b?){20})*",
                                       "(\\ba?){100}",
                                       "(($|\\<\\B)+[ab]*)*",
                                       "((a{255}){255}){255}",
                                       "a{99999999999999999999}"};
  for (size_t i = 0; i < COUNT(costly); i++)
    BAD(SET(optimizer, "no_decay", costly[i]), "too large");
  BAD(SET(optimizer, "no_decay", "h\\.\\d+\\.bias"), "has \\d*[0-9]");
  BAD(SET(optimizer, "no_decay", "(a*)\\1"), "has \\1");
  BAD(SET(optimizer, "no_decay", ""), "is empty");
  OK(SET(optimizer, "no_decay", "a{2048}", "[]{}[:alpha:]\\d]{200}", "\\{9999}", "\\bbias\\b",
         "^(.*\\.)?h\\.[0-9]{1,3}\\.(ln_[12]|\\w+norm)(\\.|$)", "a)b"));
}

TEST(control_characters_are_escaped_once) {
  static const char *const cases[][2] = {
      {"a\nb\r\t\x1b[2J\x7f", "a\\nb\\r\\t\\x1b[2J\\x7f"},
      {"\xc2\x9b \xe2\x80\xa8", "\\u009b \\u2028"},
      {"\x9b \xc0\x8a \xed\xa0\x80 \xe2\x82", "\\x9b \\xc0\\x8a \\xed\\xa0\\x80 \\xe2\\x82"},
      {"\xc3\xa9\xe2\x82\xac\xf0\x9f\x99\x82 \\n", "\xc3\xa9\xe2\x82\xac\xf0\x9f\x99\x82 \\n"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    halay_fail(HALAY_ERROR_CALLBACK, "%s", cases[i][0]);
    halay_fail(HALAY_ERROR_CALLBACK, "%s", halay_last_error());
    assert_string_equal(halay_last_error(), cases[i][1]);
  }
  halay_optimizer *optimizer = uncommitted("adamw");
  OK(SET(optimizer, "no_decay", "a\nb"));
  OK(halay_optimizer_commit(optimizer));
  assert_warnings("the no_decay pattern 'a\\nb' matches no tensor|");
}

TEST(escaped_text_is_cut_between_characters) {
  char text[6];
  assert_int_equal(halay_escape("ab\x1b.", text, sizeof text), 7);
  assert_string_equal(text, "ab");
  assert_int_equal(halay_escape("a\x1b", text, sizeof text), 5);
  assert_string_equal(text, "a\\x1b");
  assert_int_equal(halay_escape("\n", NULL, 0), 2);
  assert_int_equal(halay_escape(NULL, text, sizeof text), 0);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      CASE(a_pattern_in_the_wrong_case_is_refused_at_the_commit),
      CASE(after_the_commit_a_bad_pattern_is_refused_at_once_and_the_old_list_stays),
      CASE(each_pattern_that_matches_nothing_gets_one_warning),
      CASE(a_presets_patterns_are_checked_too),
      CASE(a_costly_or_misleading_pattern_is_refused),
      CASE(control_characters_are_escaped_once),
      cmocka_unit_test(escaped_text_is_cut_between_characters),
  };
  return run_job(tests, COUNT(tests));
}
