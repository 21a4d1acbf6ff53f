/* The doubles must detect races on the kernels' tables, both between two streams and between the
 * thread blocks of one kernel. */
#include "core/util.h"
#include "tests/doubles/controls.h"
#include "tests/doubles/simt.h"
#include "tests/gpu/bare_gpu.h"
#include "tests/support/check.h"

#include <stdalign.h>

enum { ELEMENTS = 64 };

typedef struct gpu_image {
  alignas(64) float weights[ELEMENTS], grad[ELEMENTS], m[ELEMENTS], v[ELEMENTS], master[ELEMENTS];
  kernel_block block;
  kernel_tensor tensor;
  kernel_coefficients coefficients;
  kernel_update update;
  kernel_norms norms;
  kernel_sums sums;
  kernel_scalars scalars;
  kernel_statistics statistics;
  uint32_t abort_flag;
} gpu_image;

static bare_gpu gpu;
static gpu_image *on_host, *on_gpu;

/* ---- Between streams. */

enum {
  BLOCK = 1 << 0,
  TENSOR = 1 << 1,
  COEFFICIENTS = 1 << 2,
  UPDATE = 1 << 3,
  NORMS = 1 << 4,
  SUMS = 1 << 5,
  SCALARS = 1 << 6,
  STATISTICS = 1 << 7,
  ABORT_FLAG = 1 << 8
};

#define FIELD(name)                                                                                \
  { offsetof(gpu_image, name), sizeof on_host->name }
static const struct {
  size_t offset, bytes;
} fields[] = {FIELD(block), FIELD(tensor),  FIELD(coefficients), FIELD(update),    FIELD(norms),
              FIELD(sums),  FIELD(scalars), FIELD(statistics),   FIELD(abort_flag)};

static void launch(kernel_op op) {
  kernel_tables tables = {
      &on_gpu->block,        &on_gpu->tensor,  1,
      &on_gpu->coefficients, &on_gpu->update,  &on_gpu->norms,
      &on_gpu->sums,         &on_gpu->scalars, .statistics = &on_gpu->statistics};
  kernel_args args = {.op = op,
                      .tables = &tables,
                      .end_block = 1,
                      .tensor_type = op == KERNEL_REFRESH_MASTERS ? HALAY_BF16 : HALAY_F32,
                      .wants_statistics = op == KERNEL_SUM_NORM,
                      .abort_flag = &on_gpu->abort_flag};
  OK(gpu.kernels->launch(gpu.kernels, &args, NULL));
}

static void upload_image(void) {
  *on_host = (gpu_image){.block.length = ELEMENTS,
                         .coefficients.eps = 1,
                         .tensor = {on_gpu->weights, on_gpu->grad, on_gpu->m, on_gpu->v,
                                    on_gpu->master, .block_count = 1, .is_held = true}};
  OK(gpu.device->copy(gpu.device, on_gpu, on_host, sizeof *on_host, NULL));
  OK(gpu.device->synchronize(gpu.device));
}

/* Returns a bit for each table whose upload, or download, on another stream races with the
 * kernel. */
static unsigned racing_tables(kernel_op op, bool uploads) {
  stream_handle other = NULL;
  OK(gpu.device->create_stream(gpu.device, &other));
  unsigned racing = 0;
  for (size_t i = 0; i < LENGTH(fields); i++) {
    upload_image();
    char *here = (char *)on_host + fields[i].offset;
    char *there = (char *)on_gpu + fields[i].offset;
    size_t before = counters.races;
    launch(op);
    OK(gpu.device->copy(gpu.device, uploads ? there : here, uploads ? here : there, fields[i].bytes,
                        other));
    OK(gpu.device->synchronize(gpu.device));
    racing |= (unsigned)(counters.races > before) << i;
  }
  gpu.device->destroy_stream(gpu.device, other);
  return racing;
}

TEST(a_copy_on_another_stream_races_with_just_the_tables_that_a_kernel_uses) {
  enum { ON_BLOCKS = BLOCK | TENSOR | UPDATE | ABORT_FLAG };
  static const struct {
    kernel_op op;
    unsigned reads, writes;
  } uses[] = {{KERNEL_PACK, ON_BLOCKS, 0},
              {KERNEL_SUM_NORM, ON_BLOCKS | SCALARS, NORMS | STATISTICS},
              {KERNEL_ADAMW, ON_BLOCKS | SCALARS | COEFFICIENTS, 0},
              {KERNEL_LAMB, ON_BLOCKS | SCALARS | COEFFICIENTS, NORMS},
              {KERNEL_APPLY_DIRECTION, ON_BLOCKS | SCALARS | COEFFICIENTS, 0},
              {KERNEL_TRUST_RATIOS, BLOCK | TENSOR | COEFFICIENTS | NORMS, UPDATE},
              {KERNEL_CLIP, BLOCK | TENSOR | UPDATE | NORMS, SUMS | SCALARS},
              {KERNEL_CHECKSUM, BLOCK | TENSOR, SCALARS},
              {KERNEL_REFRESH_MASTERS, BLOCK | TENSOR, 0}};
  for (size_t i = 0; i < LENGTH(uses); i++) {
    assert_int_equal(racing_tables(uses[i].op, true), uses[i].reads | uses[i].writes);
    assert_int_equal(racing_tables(uses[i].op, false), uses[i].writes);
  }
}

TEST(tables_are_not_counted_as_traffic) {
  upload_image();
  size_t before = counters.bytes;
  launch(KERNEL_SUM_NORM);
  launch(KERNEL_CLIP);
  OK(gpu.device->synchronize(gpu.device));
  assert_int_equal(counters.bytes - before, sizeof on_gpu->weights + sizeof on_gpu->grad);
}

/* ---- Between thread blocks. */

typedef enum omission { NOTHING, FIRST_FENCE, ATOMIC, SECOND_FENCE, BARRIER, OMISSIONS } omission;

/* Thread block 1, which runs first, passes a value to all threads of thread block 0. */
static void pass_value_between_thread_blocks(simt_kernel unused, const void *parameter) {
  (void)unused;
  omission omitted = *(const omission *)parameter;
  if (threadIdx.x == blockDim.x - 1) {
    if (blockIdx.x == 1) simt_table_access(&on_gpu->sums, sizeof on_gpu->sums, true);
    if (omitted != FIRST_FENCE) simt_fence();
    if (omitted != ATOMIC) simt_atomic(&on_gpu->scalars.finished_thread_blocks);
    if (omitted != SECOND_FENCE) simt_fence();
  }
  if (omitted != BARRIER) simt_barrier();
  if (blockIdx.x == 0) simt_table_access(&on_gpu->sums, sizeof on_gpu->sums, false);
}

TEST(thread_blocks_race_unless_they_use_both_fences_an_atomic_and_a_barrier) {
  for (omission omitted = NOTHING; omitted < OMISSIONS; omitted++) {
    size_t before = counters.races;
    simt_launch((simt_kernel)pass_value_between_thread_blocks, pass_value_between_thread_blocks,
                (dim3){2, 1, 1}, (dim3){64, 1, 1}, &omitted, sizeof omitted, NULL);
    OK(gpu.device->synchronize(gpu.device));
    assert_int_equal(counters.races > before, omitted != NOTHING);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_copy_on_another_stream_races_with_just_the_tables_that_a_kernel_uses),
      cmocka_unit_test(tables_are_not_counted_as_traffic),
      cmocka_unit_test(thread_blocks_race_unless_they_use_both_fences_an_atomic_and_a_barrier),
  };
  faults.only_counts_races = true;
  gpu = bare_gpu_open();
  on_host = bare_gpu_pin(gpu, sizeof *on_host);
  on_gpu = bare_gpu_allocate(gpu, sizeof *on_gpu);
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  bare_gpu_close(gpu);
  return failures;
}
