/* The type in which data is sent between hosts of more than two GPUs, where NCCL does the sum. */
#include "tests/gpu/layers.h"

enum { LENGTH = LAYER_LENGTH };
static float values[LENGTH];

/* Small whole numbers, whose sums are exact in 16 bits. */
static void put_terms(halay_optimizer *optimizer, void *to, halay_dtype type) {
  for (int i = 0; i < LENGTH; i++) values[i] = (float)(i % 7 + rank);
  put_floats(optimizer, to, type, values, LENGTH);
}

static void expect_means(halay_optimizer *optimizer, const void *from, halay_dtype type,
                         double factor) {
  get_floats(optimizer, values, from, type, LENGTH);
  for (int i = 0; i < LENGTH; i++) NEAR(values[i], factor * (i % 7 + (ranks - 1) / 2.0), 1e-6);
}

TEST(a_step_sends_16_bits_if_and_only_if_it_is_asked_to) {
  assert_string_equal(halay_transport_name(context), "nccl");
  for (int variant = 0; variant < 12; variant++) {
    halay_dtype type = variant & 1 ? HALAY_BF16 : HALAY_F32;
    halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS,
                                       .strategy = variant & 2 ? "replicated" : "sharded",
                                       .compression = (halay_compression)(variant / 4)};
    halay_optimizer *optimizer = one_typed_tensor("sgd", type, LENGTH, &options);
    OK(halay_optimizer_set(optimizer, "lr", 1));
    put_terms(optimizer, grads_of(optimizer, "w"), type);
    size_t before = counters.summed_16_bit_bytes;
    OK(halay_step(optimizer, NULL));
    assert_int_equal(counters.summed_16_bit_bytes > before, options.compression != 0);
    expect_means(optimizer, weights_of(optimizer, "w"), type, -1);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(an_allreduce_sends_16_bits_only_if_asked_and_keeps_its_scales_and_bounds) {
  for (int variant = 0; variant < 4; variant++) {
    halay_dtype type = variant == 3 ? HALAY_BF16 : HALAY_F32;
    halay_optimizer *optimizer = one_typed_tensor("sgd", type, 2 * (int64_t)LENGTH, NULL);
    halay_op op = {HALAY_OP_DEFAULTS,
                   .name = "x",
                   .dtype = type,
                   .shape = (int64_t[]){LENGTH},
                   .ndim = 1,
                   .on_gpu = true,
                   .output = grads_of(optimizer, "w"),
                   .reduction = HALAY_AVERAGE,
                   .compression = (halay_compression)(variant % 3),
                   .prescale = 0.5,
                   .postscale = 8};
    put_terms(optimizer, op.output, type);
    size_t before = counters.summed_16_bit_bytes;
    OK(halay_run(context, &op, 1));
    assert_int_equal(counters.summed_16_bit_bytes - before, op.compression ? 2 * LENGTH : 0);
    expect_means(optimizer, op.output, type, 4);
    expect_means(optimizer, (char *)op.output + LENGTH * (size_t)(type == HALAY_F32 ? 4 : 2), type,
                 0);
    OK(halay_optimizer_destroy(optimizer));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_step_sends_16_bits_if_and_only_if_it_is_asked_to),
      cmocka_unit_test(an_allreduce_sends_16_bits_only_if_asked_and_keeps_its_scales_and_bounds),
  };
  return run_job_on("cuda", tests, COUNT(tests));
}
