#include "tests/support/cases.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

void for_each_case(const char *file, const char *(*run)(json_t *one)) {
  const char *folder = getenv("HALAY_REFERENCE_DIR");
  char path[PATH_MAX];
  const char *chosen = folder && *folder ? folder : "tests/reference";
  /* CTest changes directory, so a relative folder starts from the project's root. */
  snprintf(path, sizeof path, "%s%s/%s", chosen[0] == '/' ? "" : PROJECT_ROOT "/", chosen, file);
  if (folder && access(path, F_OK) != 0 && access(dirname(strdupa(path)), F_OK) == 0) {
    print_message("  skipped, as there is no %s\n", path);
    return;
  }
  json_error_t error;
  json_t *root = json_load_file(path, 0, &error);
  if (!root) fail_msg("%s, line %d: %s", path, error.line, error.text);
  /* A file may be missing or have no cases in a folder that the user chose, but not in the
   * project's own. */
  assert_true(folder || json_array_size(at(root, "cases")) > 0);
  size_t index = 0;
  json_t *one = NULL;
  json_array_foreach(at(root, "cases"), index, one) {
    print_message("  %s: ", json_string_value(at(one, "name")));
    const char *skipped =
        json_is_true(at(one, "quirk")) ? "it shows another library's fault" : run(one);
    print_message("%s%s\n", skipped ? "skipped, as " : "ok", skipped ? skipped : "");
  }
  json_decref(root);
}

json_t *at(json_t *object, const char *path) {
  for (const char *key = path; *key; key += *key == '.') {
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(key, "."), key);
    object = json_object_get(object, name);
    key += strlen(name);
  }
  if (!object) fail_msg("the case has no %s", path);
  return object;
}

double number(json_t *value) {
  assert_non_null(value);
  if (json_is_string(value)) return strtod(json_string_value(value), NULL);
  return json_is_true(value) ? 1 : json_number_value(value);
}

bool has_text(json_t *object, const char *key, const char *text) {
  const char *value = json_string_value(json_object_get(object, key));
  return value && strcmp(value, text) == 0;
}

void read_floats(json_t *array, float *values) {
  for (size_t i = 0; i < json_array_size(array); i++)
    values[i] = (float)number(json_array_get(array, i));
}

halay_dtype case_dtype(json_t *object, const char *key) {
  if (has_text(object, key, "bf16")) return HALAY_BF16;
  return has_text(object, key, "fp16") ? HALAY_F16 : HALAY_F32;
}

halay_loss_scale case_loss_scale(json_t *options) {
  halay_loss_scale scale = {HALAY_LOSS_SCALE_DEFAULTS};
  if (!json_object_get(options, "loss_scale_mode")) return scale;
  if (has_text(options, "loss_scale_mode", "static")) scale.mode = HALAY_SCALE_STATIC;
  if (has_text(options, "loss_scale_mode", "dynamic")) scale.mode = HALAY_SCALE_DYNAMIC;
  scale.scale = number(at(options, "loss_scale"));
  scale.counter = (int64_t)number(at(options, "counter"));
  scale.period = (int64_t)number(at(options, "period"));
  scale.factor = number(at(options, "factor"));
  scale.min_scale = number(at(options, "min_loss_scale"));
  return scale;
}

void add_case_tensors(halay_optimizer *optimizer, json_t *one) {
  halay_dtype dtype = case_dtype(at(one, "options"), "grad_dtype");
  size_t index = 0;
  json_t *tensor = NULL;
  json_array_foreach(at(one, "tensors"), index, tensor) {
    int64_t shape[HALAY_MAX_DIMS];
    size_t ndim = json_array_size(at(tensor, "shape"));
    assert_true(ndim <= HALAY_MAX_DIMS);
    for (size_t axis = 0; axis < ndim; axis++)
      shape[axis] = (int64_t)number(json_array_get(at(tensor, "shape"), axis));
    OK(halay_optimizer_add(optimizer, json_string_value(at(tensor, "name")), dtype, shape,
                           (int)ndim, NULL));
  }
  OK(halay_optimizer_commit(optimizer));
  json_array_foreach(at(one, "tensors"), index, tensor) {
    size_t length = json_array_size(at(tensor, "data"));
    float *values = zeros(length, sizeof *values);
    read_floats(at(tensor, "data"), values);
    halay_param *param = halay_optimizer_param(optimizer, index);
    OK(dtype == HALAY_F32
           ? halay_upload(optimizer, halay_param_data(param), values, length * sizeof *values)
           : halay_param_write_state(param, "master", values, (int64_t)length));
    free(values);
  }
}

void expect_floats(json_t *want, const float *got, double tol) {
  double largest = 0;
  for (size_t i = 0; i < json_array_size(want); i++) {
    double value = number(json_array_get(want, i));
    if (isfinite(value)) largest = fmax(largest, fabs(value));
  }
  for (size_t i = 0; i < json_array_size(want); i++)
    NEAR(got[i], (float)number(json_array_get(want, i)), tol * largest);
}

void expect_number(json_t *want, double got, double tol) {
  NEAR(got, number(want), tol * fabs(number(want)));
}

void expect_weights(json_t *want, halay_optimizer *optimizer, double tol) {
  assert_int_equal(json_array_size(want), halay_optimizer_param_count(optimizer));
  for (size_t i = 0; i < json_array_size(want); i++) {
    size_t length = json_array_size(json_array_get(want, i));
    float *values = zeros(length, sizeof *values);
    OK(halay_download(optimizer, values, halay_param_data(halay_optimizer_param(optimizer, i)),
                      length * sizeof *values));
    expect_floats(json_array_get(want, i), values, tol);
    free(values);
  }
}
