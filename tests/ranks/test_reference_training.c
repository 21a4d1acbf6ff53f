/* Loss scales, schedules and the outfeed against other libraries' outputs. The argument is the
 * device. */
#include "tests/support/cases.h"
#include "tests/support/device_memory.h"

#include <stdio.h>
#include <unistd.h>

static halay_optimizer *copying_optimizer; /* for copies to and from the device */

#define EACH(array, item)                                                                          \
  for (size_t item##_index = 0, item##_count = json_array_size(array);                             \
       item##_index < item##_count && ((item) = json_array_get(array, item##_index));              \
       item##_index++)

/* ---- Loss scales. */

static halay_array new_array(size_t length, halay_dtype dtype) {
  return (halay_array){device_floats(context, length + 1), (int64_t)length, dtype};
}

static halay_array array_of(json_t *list, halay_dtype dtype) {
  halay_array array = new_array(json_array_size(list), dtype);
  float *values = zeros(json_array_size(list), sizeof *values);
  read_floats(list, values);
  put_floats(copying_optimizer, array.data, dtype, values, array.length);
  free(values);
  return array;
}

static void expect_and_free(json_t *want, halay_array got, double tol) {
  float *values = zeros((size_t)got.length, sizeof *values);
  get_floats(copying_optimizer, values, got.data, got.dtype, got.length);
  expect_floats(want, values, tol);
  free(values);
  device_free(context, got.data);
}

static void check_adjust(halay_loss_scale *scale, json_t *step) {
  json_t *finite = NULL;
  EACH(at(step, "in.finite"), finite) {
    OK(halay_loss_scale_adjust(scale, json_is_true(finite)));
    NEAR(scale->scale, (float)number(json_array_get(at(step, "out.loss_scale"), finite_index)), 0);
    assert_int_equal(scale->counter, number(json_array_get(at(step, "out.counter"), finite_index)));
  }
}

static void check_scaling(double scale, json_t *step, double tol) {
  bool unscales = has_text(at(step, "in"), "op", "unscale");
  halay_array x = array_of(at(step, "in.x"), case_dtype(at(step, "in"), "dtype"));
  halay_array y = new_array((size_t)x.length, unscales ? HALAY_F32 : x.dtype);
  OK((unscales ? halay_unscale : halay_scale)(context, y, x, scale, NULL));
  expect_and_free(at(step, "out.y"), y, tol);
  device_free(context, x.data);
}

static void check_all_finite(json_t *step) {
  json_t *lists = at(step, "in.xs");
  json_t *list = NULL;
  halay_array *arrays = zeros(json_array_size(lists), sizeof *arrays);
  bool is_finite = false;
  EACH(lists, list) arrays[list_index] = array_of(list, case_dtype(at(step, "in"), "dtype"));
  OK(halay_all_finite(context, arrays, json_array_size(lists), &is_finite, NULL));
  assert_int_equal(is_finite, json_is_true(at(step, "out.finite")));
  for (size_t i = 0; i < json_array_size(lists); i++) device_free(context, arrays[i].data);
  free(arrays);
}

static void check_select(json_t *step) {
  json_t *want = NULL;
  EACH(at(step, "out.ys"), want) {
    halay_array a = array_of(json_array_get(at(step, "in.a"), want_index), HALAY_F32);
    halay_array b = array_of(json_array_get(at(step, "in.b"), want_index), HALAY_F32);
    OK(halay_select(context, a, json_is_true(at(step, "in.pred")), a, b, NULL));
    expect_and_free(want, a, 0);
    device_free(context, b.data);
  }
}

static const char *run_loss_scale(json_t *one) {
  halay_loss_scale scale = case_loss_scale(at(one, "options"));
  json_t *step = NULL;
  EACH(at(one, "steps"), step) {
    if (has_text(at(step, "in"), "op", "adjust"))
      check_adjust(&scale, step);
    else if (has_text(at(step, "in"), "op", "all_finite"))
      check_all_finite(step);
    else if (has_text(at(step, "in"), "op", "select"))
      check_select(step);
    else
      check_scaling(scale.scale, step, number(at(one, "tol")));
  }
  return NULL;
}

TEST(loss_scale) {
  copying_optimizer = one_tensor("sgd", 1);
  for_each_case("loss_scale.json", run_loss_scale);
}

/* ---- Schedules. */

/* Returns 0 if there is no such key. */
static double optional(json_t *object, const char *key) {
  return json_number_value(json_object_get(object, key));
}

static double *doubles_of(json_t *list) {
  double *values = zeros(json_array_size(list), sizeof *values);
  for (size_t i = 0; i < json_array_size(list); i++) values[i] = number(json_array_get(list, i));
  return values;
}

static void expect_rates(json_t *one, halay_status status, halay_schedule *schedule) {
  json_t *step = NULL;
  EACH(at(one, "steps"), step) {
    bool fails = json_object_get(at(step, "out"), "error");
    assert_int_equal(status, fails ? HALAY_ERROR_ARGUMENT : HALAY_OK);
    if (fails) continue;
    float *rates = zeros(json_array_size(at(step, "in.step")), sizeof *rates);
    json_t *count = NULL;
    EACH(at(step, "in.step"), count) {
      double lr = 0;
      OK(halay_schedule_rate(schedule, (int64_t)number(count), &lr));
      rates[count_index] = (float)lr;
    }
    expect_floats(at(step, "out.lr"), rates, number(at(one, "tol")));
    free(rates);
  }
  halay_schedule_destroy(schedule);
}

static double ramp(void *options, int64_t step) { return optional(options, "lr") + (double)step; }

static halay_schedule *stepped(json_t *options) {
  halay_schedule *schedule = NULL;
  size_t count = json_array_size(at(options, "boundaries"));
  int64_t *boundaries = zeros(count, sizeof *boundaries);
  double *values = doubles_of(at(options, "values"));
  for (size_t i = 0; i < count; i++)
    boundaries[i] = (int64_t)number(json_array_get(at(options, "boundaries"), i));
  OK(halay_schedule_stepped(boundaries, count, values, &schedule));
  free(boundaries);
  free(values);
  return schedule;
}

static const char *run_schedule(json_t *one) {
  json_t *options = at(one, "options");
  halay_schedule *schedule = NULL;
  double lr = optional(options, "lr");
  double steps = optional(options, "decay_steps");
  if (has_text(options, "schedule", "const")) OK(halay_schedule_constant(lr, &schedule));
  if (has_text(options, "schedule", "cosine"))
    OK(halay_schedule_cosine(lr, (int64_t)steps, &schedule));
  if (has_text(options, "schedule", "polynomial"))
    OK(halay_schedule_polynomial(lr, optional(options, "end"), steps, optional(options, "power"),
                                 &schedule));
  if (has_text(options, "schedule", "ramp")) OK(halay_schedule_function(ramp, options, &schedule));
  if (has_text(options, "schedule", "stepped")) schedule = stepped(options);
  if (!has_text(options, "warmup", "none"))
    OK(halay_schedule_add_warmup(schedule, json_string_value(at(options, "warmup")),
                                 (int64_t)optional(options, "warmup_steps")));
  if (optional(options, "stair") > 0)
    OK(halay_schedule_add_staircase(schedule, (int64_t)optional(options, "stair")));
  expect_rates(one, HALAY_OK, schedule);
  return NULL;
}

static void check_from_struct(json_t *one) {
  json_t *options = at(one, "options");
  json_t *params = at(options, "params");
  double *boundaries = doubles_of(json_object_get(params, "boundaries"));
  double *values = doubles_of(json_object_get(params, "values"));
  halay_schedule_config config = {
      HALAY_SCHEDULE_CONFIG_DEFAULTS,
      .name = json_string_value(at(options, "name")),
      .global_batch_size = (int64_t)optional(options, "global_batch_size"),
      .updates_per_epoch = (int64_t)optional(options, "updates_per_epoch"),
      .factor = optional(options, "factor"),
      .initial_learning_rate = optional(params, "initial_learning_rate"),
      .epochs_to_total_decay = optional(params, "epochs_to_total_decay"),
      .end_learning_rate_ratio = optional(params, "end_learning_rate_ratio"),
      .power = optional(params, "power"),
      .boundaries = boundaries,
      .values = values,
      .boundary_count = json_array_size(json_object_get(params, "boundaries")),
      .value_count = json_array_size(json_object_get(params, "values")),
      .warmup_mode = json_string_value(json_object_get(at(options, "warmup"), "warmup_mode")),
      .warmup_epochs = optional(at(options, "warmup"), "warmup_epochs"),
      .staircase = json_is_true(at(options, "staircase"))};
  halay_schedule *schedule = NULL;
  halay_status status = halay_schedule_create(&config, &schedule);
  expect_rates(one, status, schedule);
  free(boundaries);
  free(values);
}

static const char *run_factory(json_t *one) {
  check_from_struct(one);
  char path[] = "schedule-XXXXXX";
  halay_schedule *schedule = NULL;
  int file = mkstemp(path);
  assert_int_equal(json_dumpfd(at(one, "options"), file, 0), 0);
  halay_status status = halay_schedule_load(path, 0, 0, &schedule);
  close(file);
  unlink(path);
  expect_rates(one, status, schedule);
  return NULL;
}

TEST(schedules) { for_each_case("schedules.json", run_schedule); }
TEST(schedule_factory) { for_each_case("schedule_factory.json", run_factory); }

/* ---- The outfeed. */

static void expect_records(json_t *out, halay_outfeed *queue, double tol) {
  size_t count = 0;
  json_t *record = NULL;
  json_t *want = NULL;
  OK(halay_outfeed_dequeue(queue, &count));
  assert_int_equal(halay_outfeed_enqueued(queue), json_is_true(at(out, "enqueued")));
  assert_int_equal(count, json_array_size(at(out, "records")));
  EACH(at(out, "records"), record) {
    assert_int_equal(halay_outfeed_entry_count(queue, record_index), json_array_size(record));
    EACH(record, want) {
      halay_outfeed_entry entry = {HALAY_OUTFEED_ENTRY_DEFAULTS};
      OK(halay_outfeed_read(queue, record_index, want_index, &entry));
      assert_string_equal(entry.key, json_string_value(at(want, "name")));
      assert_int_equal(entry.length, json_array_size(at(want, "data")));
      expect_floats(at(want, "data"), entry.values, tol);
    }
  }
}

static void replay_outfeed(json_t *one, bool accumulates_last) {
  json_t *filters = at(one, "options.filters");
  json_t *item = NULL;
  json_t *step = NULL;
  json_t *micro_batch = NULL;
  const char **texts = zeros(json_array_size(filters), sizeof *texts);
  EACH(filters, item) texts[item_index] = json_string_value(item);
  halay_outfeed_options options = {
      HALAY_OUTFEED_DEFAULTS, .mode = json_string_value(at(one, "options.mode")),
      .filters = json_is_array(filters) ? texts : NULL, .filter_count = json_array_size(filters)};
  halay_optimizer *optimizer = NULL;
  halay_outfeed *queue = NULL;
  OK(halay_optimizer_create(
      context, "sgd",
      &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS,
                                 .strategy = accumulates_last ? "sharded" : "replicated"},
      &optimizer));
  add_case_tensors(optimizer, one);
  OK(halay_outfeed_create(context, 0, &queue));
  /* Where no filter matches, the reference records nothing, and Halay refuses the outfeed. */
  bool is_idle = strcmp(json_string_value(at(one, "name")), "filter_is_plain_text") == 0;
  FAILS(halay_optimizer_add_outfeed(optimizer, queue, &options),
        is_idle ? HALAY_ERROR_ARGUMENT : HALAY_OK, is_idle ? "part of any key" : "");
  free(texts);
  EACH(at(one, "steps"), step) {
    EACH(at(step, "in.micro_grads"), micro_batch) {
      bool accumulates = accumulates_last || micro_batch_index + 1 < micro_batch_count;
      EACH(micro_batch, item) {
        halay_param *param = halay_optimizer_param(optimizer, item_index);
        float *values = zeros(json_array_size(item), sizeof *values);
        read_floats(item, values);
        put_floats(optimizer, halay_param_grad(param), HALAY_F32, values,
                   halay_param_length(param));
        free(values);
        if (!accumulates) OK(halay_param_ready(param));
      }
      OK(accumulates ? halay_accumulate(optimizer)
                     : halay_barrier(context, "reductions could start"));
    }
    OK(halay_step(optimizer, NULL));
    expect_records(at(step, "out"), queue, number(at(one, "tol")));
  }
  OK(halay_optimizer_destroy(optimizer));
}

static const char *run_outfeed(json_t *one) {
  replay_outfeed(one, false);
  replay_outfeed(one, true);
  return NULL;
}

/* The values are divided among the ranks, so some ranks have none. */
static const char *run_outfeed_callback(json_t *one) {
  halay_callbacks *callbacks = NULL;
  halay_outfeed *queue = NULL;
  halay_logs *logs = NULL;
  json_t *step = NULL;
  json_t *item = NULL;
  OK(halay_outfeed_create(context, 0, &queue));
  OK(halay_logs_create(&logs));
  OK(halay_callbacks_create(copying_optimizer, &callbacks));
  OK(halay_callbacks_add_outfeed(callbacks, queue, json_string_value(at(one, "options.name"))));
  OK(halay_on_train_begin(callbacks, NULL));
  OK(halay_on_epoch_begin(callbacks, 0));
  for (int evaluates = 0; evaluates < 2; evaluates++) {
    if (evaluates) OK(halay_on_eval_begin(callbacks));
    EACH(at(one, "steps"), step) {
      halay_logs_clear(logs);
      OK((evaluates ? halay_on_eval_batch_begin : halay_on_batch_begin)(callbacks, 0));
      EACH(at(step, "in.values"), item) {
        if ((int)item_index % ranks == rank)
          OK(halay_outfeed_enqueue(queue, "value", (float[]){(float)number(item)}, 1));
      }
      OK((evaluates ? halay_on_eval_batch_end : halay_on_batch_end)(callbacks, logs));
      assert_int_equal(halay_logs_count(logs), json_array_size(at(step, "out.logs")));
      EACH(at(step, "out.logs"), item) {
        double got = 0;
        OK(halay_logs_get(logs, json_string_value(at(item, "name")), &got));
        expect_number(at(item, "value"), got, number(at(one, "tol")));
      }
    }
  }
  halay_callbacks_destroy(callbacks);
  halay_logs_destroy(logs);
  return NULL;
}

TEST(outfeed) { for_each_case("outfeed.json", run_outfeed); }
TEST(outfeed_callback) { for_each_case("outfeed_callback.json", run_outfeed_callback); }

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(loss_scale), cmocka_unit_test(schedules),
                                     cmocka_unit_test(schedule_factory), cmocka_unit_test(outfeed),
                                     cmocka_unit_test(outfeed_callback)};
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
