/* Reading the reference cases; tests/reference/README.md gives their format. */
#pragma once

#include "tests/support/job.h"

#include <jansson.h>

/* Runs `run` on each case of the file that is not a quirk. `run` returns NULL, or its reason to
 * skip. */
void for_each_case(const char *file, const char *(*run)(json_t *one));

/* Follows a path such as "in.grads", which must exist. */
json_t *at(json_t *object, const char *path);
/* Also reads flags, null as 0, and "inf", "-inf" and "nan". */
double number(json_t *value);
bool has_text(json_t *object, const char *key, const char *text);

/* Returns "fp32" if the object has no such key. */
halay_dtype case_dtype(json_t *object, const char *key);
halay_loss_scale case_loss_scale(json_t *options);

/* The tensors have the case's grad_dtype. If that has 16 bits, the case's weights are the master
 * weights. */
void add_case_tensors(halay_optimizer *optimizer, json_t *one);
void read_floats(json_t *array, float *values);

/* The tolerance is `tol` times the largest finite value expected. */
void expect_floats(json_t *want, const float *got, double tol);
void expect_number(json_t *want, double got, double tol);
void expect_weights(json_t *want, halay_optimizer *optimizer, double tol);
