/* A random named operation, and a serial oracle for its result. Every rank draws the same operation
 * from a seed. */
#pragma once

#include "tests/support/tensors.h"

/* With more ranks, the oracle's products would overflow the narrow types. */
enum { MAX_TEST_RANKS = 5 };

typedef struct test_set {
  halay_process_set *handle; /* NULL for all ranks */
  int members[MAX_TEST_RANKS];
  int size, own_rank; /* own_rank is -1 if this rank is not a member */
} test_set;

typedef struct random_op {
  uint64_t seed;
  const test_set *set;
  int root;
  int64_t rows, shape[2], splits[MAX_TEST_RANKS];
  void *input, *output;
} random_op;

/* Fills in all of `op` except its name, and writes its input. */
void random_op_create(random_op *self, halay_op *op, const test_set *set, uint64_t seed,
                      bool may_be_large);
/* Compares the result with the oracle's, and frees the operation's memory. */
void random_op_check(random_op *self, const halay_op *op, halay_handle *handle, size_t index);
