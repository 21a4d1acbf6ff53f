#include "tests/support/random_op.h"

#include "tests/support/noise.h"

/* Small whole numbers, whose sums and products every type holds exactly or wraps. */
static double value_at(const random_op *self, const halay_op *op, int member, size_t index) {
  uint64_t seed = self->seed ^ (uint64_t)member << 40 ^ index << 3;
  double value = (double)noise_below(&seed, op->dtype == HALAY_BOOL ? 2 : 4);
  return op->dtype < HALAY_U8 ? value - 1 : value;
}

/* The rows that one member sends to another. */
static int64_t split_of(const random_op *self, const halay_op *op, int from, int to) {
  uint64_t seed =
      self->seed + (uint64_t)(from * MAX_TEST_RANKS + (op->kind == HALAY_ALLTOALL ? to : 0));
  return self->seed % 4 == 0 ? self->rows : (int64_t)noise_below(&seed, (size_t)self->rows + 1);
}

static void choose_arithmetic(halay_op *op, uint64_t *seed) {
  op->reduction =
      one_in(seed, 2) ? HALAY_SUM : (halay_reduction)noise_below(seed, HALAY_PRODUCT + 1);
  if (op->dtype == HALAY_BOOL && op->reduction == HALAY_AVERAGE) op->reduction = HALAY_MAX;
  if (op->dtype != HALAY_BOOL && one_in(seed, 5)) op->prescale = 2;
  if (op->dtype != HALAY_BOOL && one_in(seed, 5)) op->postscale = 0.5;
  if (op->kind == HALAY_ALLREDUCE && op->dtype <= HALAY_F64 && one_in(seed, 4))
    op->compression = (halay_compression)(1 + noise_below(seed, 2));
}

void random_op_create(random_op *self, halay_op *op, const test_set *set, uint64_t seed,
                      bool may_be_large) {
  static const size_t limits[] = {2, 5, 40, 700, 3000};
  *self = (random_op){.seed = random_next(&seed), .set = set};
  *op = (halay_op){HALAY_OP_DEFAULTS, .process_set = set->handle, .shape = self->shape, .ndim = 2};
  op->kind =
      one_in(&seed, 2) ? HALAY_ALLREDUCE : (halay_op_kind)noise_below(&seed, HALAY_BARRIER + 1);
  op->dtype = one_in(&seed, 3) ? HALAY_F32 : (halay_dtype)noise_below(&seed, HALAY_BOOL + 1);
  op->on_gpu = job_has_gpu() && !one_in(&seed, 4);
  self->rows = (int64_t)noise_below(&seed, 9);
  size_t limit =
      may_be_large && one_in(&seed, 24) ? 150000 : limits[noise_below(&seed, COUNT(limits))];
  self->shape[1] = (int64_t)noise_below(&seed, limit);
  self->root = (int)noise_below(&seed, (size_t)set->size);
  op->root = set->members[self->root];
  if (op->kind == HALAY_ALLREDUCE || op->kind == HALAY_REDUCESCATTER) choose_arithmetic(op, &seed);
  if (set->own_rank < 0 || op->kind == HALAY_BARRIER) return;

  self->shape[0] = op->kind == HALAY_ALLGATHER ? split_of(self, op, set->own_rank, 0) : self->rows;
  if (op->kind == HALAY_ALLTOALL) self->shape[0] = 0;
  for (int to = 0; to < set->size && op->kind == HALAY_ALLTOALL; to++)
    self->shape[0] += self->splits[to] = split_of(self, op, set->own_rank, to);
  if (op->kind == HALAY_ALLTOALL && self->seed % 4 != 0) op->splits = self->splits;
  size_t length = (size_t)(self->shape[0] * self->shape[1]);
  double *values = zeros(length, sizeof *values);
  for (size_t i = 0; i < length; i++) values[i] = value_at(self, op, set->own_rank, i);
  op->input = self->input = tensor_allocate(op->on_gpu, length);
  tensor_write(op->on_gpu, self->input, op->dtype, values, length);
  free(values);

  /* Each rank chooses for itself whether to supply an output buffer. */
  seed += (uint64_t)rank;
  bool keeps_shape = op->kind == HALAY_ALLREDUCE || op->kind == HALAY_BROADCAST;
  size_t room = (size_t)(self->rows * self->shape[1] * (keeps_shape ? 1 : set->size));
  if (one_in(&seed, 2)) op->output = self->output = tensor_allocate(op->on_gpu, room);
  if (keeps_shape && !op->output) op->output = self->input;
  op->output_bytes = 8 * room;
}

static double reduce(const random_op *self, const halay_op *op, size_t index) {
  double result = 0;
  for (int member = 0; member < self->set->size; member++) {
    double x = value_at(self, op, member, index) * (op->prescale != 0 ? op->prescale : 1);
    const double outcomes[] = {result + x, result + x, fmin(result, x), fmax(result, x),
                               result * x};
    result = member == 0 ? x : outcomes[op->reduction];
  }
  if (op->reduction == HALAY_AVERAGE) result /= self->set->size;
  if (op->dtype > HALAY_F64) result = trunc(result);
  if (op->compression && op->dtype != HALAY_F16 && op->dtype != HALAY_BF16)
    result = as_stored(op->compression == HALAY_COMPRESS_F16 ? HALAY_F16 : HALAY_BF16, result);
  return op->postscale != 0 ? result * op->postscale : result;
}

static void expect_rows_from_all(const random_op *self, const halay_op *op,
                                 const halay_op_result *result, const double *got) {
  int me = self->set->own_rank;
  int64_t rows = 0;
  for (int from = 0; from < self->set->size; from++) {
    int64_t skipped = 0;
    for (int to = 0; to < me && op->kind == HALAY_ALLTOALL; to++)
      skipped += split_of(self, op, from, to);
    assert_int_equal(result->rows_by_rank[from], split_of(self, op, from, me));
    for (int64_t i = 0; i < result->rows_by_rank[from] * self->shape[1]; i++)
      NEAR(*got++, value_at(self, op, from, (size_t)(skipped * self->shape[1] + i)), 0);
    rows += result->rows_by_rank[from];
  }
  assert_int_equal(result->rows, rows);
}

static void expect_reduced_or_copied(const random_op *self, const halay_op *op,
                                     const halay_op_result *result, const double *got) {
  int64_t first = 0;
  int64_t rows = self->rows;
  for (int member = 0; op->kind == HALAY_REDUCESCATTER && member <= self->set->own_rank; member++) {
    first += member > 0 ? rows : 0;
    rows = (self->rows + self->set->size - 1 - member) / self->set->size;
  }
  assert_int_equal(result->rows, rows);
  for (int64_t i = 0; i < rows * self->shape[1]; i++) {
    size_t index = (size_t)(first * self->shape[1] + i);
    NEAR(got[i],
         op->kind == HALAY_BROADCAST ? value_at(self, op, self->root, index)
                                     : as_stored(op->dtype, reduce(self, op, index)),
         0);
  }
}

void random_op_check(random_op *self, const halay_op *op, halay_handle *handle, size_t index) {
  halay_op_result result = {HALAY_OP_RESULT_DEFAULTS};
  OK(halay_result(handle, index, &result));
  if (op->kind == HALAY_BARRIER) return;
  if (op->output) assert_ptr_equal(result.output, op->output);
  size_t length = (size_t)(result.rows * self->shape[1]);
  double *got = zeros(length, sizeof *got);
  tensor_read(op->on_gpu, result.output, op->dtype, got, length);
  if (op->kind == HALAY_ALLGATHER || op->kind == HALAY_ALLTOALL)
    expect_rows_from_all(self, op, &result, got);
  else
    expect_reduced_or_copied(self, op, &result, got);
  free(got);
  tensor_free(op->on_gpu, self->input);
  tensor_free(op->on_gpu, self->output);
}
