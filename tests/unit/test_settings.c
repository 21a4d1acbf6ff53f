/* Where the deadline comes from, and how to have none. */
#include "core/settings.h"
#include "tests/support/check.h"

static const char ours[] = "HALAY_TIMEOUT_SECONDS";
static const char horovods[] = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS";
static const char no_check[] = "HOROVOD_STALL_CHECK_DISABLE";

static void expect_deadline(double option, const char *variable, const char *value,
                            double expected) {
  settings chosen = settings_defaults();
  setenv(variable, value, 1);
  OK(settings_read(&(halay_options){HALAY_OPTIONS_DEFAULTS, .timeout_seconds = option}, &chosen));
  unsetenv(variable);
  assert_true(chosen.timeouts.timeout_seconds == expected);
}

TEST(a_variable_of_zero_is_no_deadline_but_an_option_of_zero_is_unset) {
  expect_deadline(0, ours, "0", INFINITY);
  expect_deadline(0, horovods, " 0.0\r", INFINITY);
  expect_deadline(0, ours, "", 600);
  expect_deadline(5, ours, "0", 5);
  expect_deadline(INFINITY, ours, "5", INFINITY);
}

TEST(horovods_switch_turns_off_its_deadline_but_not_halays_own) {
  expect_deadline(0, no_check, "0", 600);
  expect_deadline(0, no_check, "1", INFINITY);
  setenv(no_check, "1", 1);
  expect_deadline(0, horovods, "5", INFINITY);
  expect_deadline(0, ours, "5", 5);
  unsetenv(no_check);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_variable_of_zero_is_no_deadline_but_an_option_of_zero_is_unset),
      cmocka_unit_test(horovods_switch_turns_off_its_deadline_but_not_halays_own),
  };
  unsetenv(ours);
  unsetenv(horovods);
  unsetenv(no_check);
  return cmocka_run_group_tests(tests, NULL, NULL);
}
