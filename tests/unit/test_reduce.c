/* Edge cases of the CPU's reductions and conversions. */
#include "core/json.h"
#include "kernels/cpu/float16.h"
#include "kernels/cpu/reduce.h"
#include "kernels/math/real_scalar.h"
#include "tests/support/check.h"
#include "tests/support/noise.h"

TEST(every_half_and_every_tie_between_two_rounds_right) {
  for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
    float x = from_f16((uint16_t)bits);
    if (isnan(x)) continue;
    assert_int_equal(to_f16(x), bits);
    float tie = x / 2 + from_f16((uint16_t)(bits + 1)) / 2;
    const float near_tie[] = {tie, nextafterf(tie, 0), nextafterf(tie, 2 * tie), 65519.9F, 65520};
    for (size_t i = 0; i < COUNT(near_tie); i++)
      NEAR(from_f16(to_f16(near_tie[i])), real_round_f16(near_tie[i]), 0);
  }
  NEAR(from_bf16(to_bf16(257)), 256, 0);
  NEAR(from_bf16(to_bf16(259)), 260, 0);
  assert_true(isnan(from_bf16(to_bf16(float_of(0x7fffffff)))));
}

TEST(the_vector_build_matches_the_reference) {
  enum { LENGTH = 1037, SOURCES = 5 };
  static float noise[LENGTH];
  static uint16_t inputs[SOURCES][LENGTH];
  static uint16_t outputs[2][LENGTH];
  const void *sources[SOURCES];
  for (halay_dtype type = HALAY_F16; type <= HALAY_BF16; type++) {
    for (int i = 0; i < SOURCES; i++) {
      noise_fill(noise, LENGTH, (uint64_t)i);
      cpu_convert(&(reduce_spec){HALAY_SUM, HALAY_F32, type, 1, 1, 1},
                  &(segment){noise, inputs[i], LENGTH}, 1);
      sources[i] = inputs[i];
    }
    reduce_spec spec = {HALAY_AVERAGE, type, type, SOURCES, 0.3, 7};
    cpu_reduce(&spec, &(reduce_args){sources, (void *[]){outputs[0]}, SOURCES, 1, LENGTH});
    cpu_reduce_reference(&spec,
                         &(reduce_args){sources, (void *[]){outputs[1]}, SOURCES, 1, LENGTH});
    assert_memory_equal(outputs[0], outputs[1], sizeof outputs[0]);
    assert_int_not_equal(outputs[0][LENGTH - 1], 0);
  }
}

TEST(integers_keep_all_64_bits_and_scaling_saturates) {
  uint64_t values[] = {UINT64_MAX - 1, 1};
  uint64_t result = 0;
  reduce_args args = {(const void *[]){values, values + 1}, (void *[]){&result}, 2, 1, 1};
  cpu_reduce(&(reduce_spec){HALAY_MAX, HALAY_U64, HALAY_U64, 1, 1, 1}, &args);
  assert_int_equal(result, UINT64_MAX - 1);
  cpu_reduce(&(reduce_spec){HALAY_MAX, HALAY_I64, HALAY_I64, 1, 1, 1}, &args);
  assert_int_equal(result, 1);
  cpu_reduce(&(reduce_spec){HALAY_SUM, HALAY_I64, HALAY_I64, 1, 1, 1e30}, &args);
  assert_int_equal(result, INT64_MIN);
}

static void *no_memory(size_t bytes) {
  (void)bytes;
  return NULL;
}

TEST(any_name_becomes_a_json_string) {
  char quoted[128];
  json_quote("a\"\\\n\xc3\xa9\xff\xed\xa0\x80\xc3", quoted);
  assert_string_equal(quoted, "\"a\\\"\\\\\\n\xc3\xa9\ufffd\ufffd\ufffd\ufffd\ufffd\"");
  json_set_alloc_funcs(no_memory, free);
  json_quote("a.0", quoted);
  assert_string_equal(quoted, "\"a.0\"");
  json_quote("a\n", quoted);
  assert_string_equal(quoted, "");
  json_set_alloc_funcs(malloc, free);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_half_and_every_tie_between_two_rounds_right),
      cmocka_unit_test(the_vector_build_matches_the_reference),
      cmocka_unit_test(integers_keep_all_64_bits_and_scaling_saturates),
      cmocka_unit_test(any_name_becomes_a_json_string)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
