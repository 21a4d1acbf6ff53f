/* Checks the installed NCCL as far as is possible without a GPU. */
#include "collectives/transport/gpu/nccl_library.h"
#include "tests/support/check.h"

#include <dlfcn.h>

TEST(the_installed_nccl_has_every_call_that_halay_uses) {
  nccl_library nccl;
  OK(nccl_library_load(&nccl));
  assert_true(nccl.version >= OLDEST_NCCL_VERSION);
  assert_non_null(strstr(nccl.error_string(NCCL_IN_PROGRESS), "in progress"));
  FAILS(nccl_fail(&nccl, "a call", 4), HALAY_ERROR_TRANSPORT, "a call failed: invalid argument");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_installed_nccl_has_every_call_that_halay_uses)};
  if (dlopen("libnccl.so.2", RTLD_NOW)) return cmocka_run_group_tests(tests, NULL, NULL);
  print_message("skipped: %s\n", dlerror());
  return 77;
}
