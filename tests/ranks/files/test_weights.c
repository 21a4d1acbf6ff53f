/* halay_optimizer_load_weights on files as other tools write them. */
#include "tests/support/job.h"

#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

static char folder[64];
static char logged[1024];
static halay_optimizer *optimizer;

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define WITH(...) (&(halay_weights_options){HALAY_WEIGHTS_DEFAULTS, __VA_ARGS__})
#define REFUSED(call, text) FAILS(call, HALAY_ERROR_FILE, text)
#define HOLDS(...) assert_weights((float[]){__VA_ARGS__}, COUNT(((float[]){__VA_ARGS__})))

/* ---- Files. */

static const char *in_folder(const char *name) {
  static char path[128];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

static void write_file(const char *name, const void *content, size_t bytes) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    FILE *file = fopen(in_folder(name), "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(content, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

/* Single quotes stand for double ones. */
static size_t copy_json(char *to, const char *json) {
  for (size_t i = 0; json[i]; i++) to[i] = (char)(json[i] == '\'' ? '"' : json[i]);
  return strlen(json);
}

static void write_json(const char *name, const char *json) {
  char text[512];
  write_file(name, text, copy_json(text, json));
}

static void write_safetensors(const char *name, const char *header, const void *data,
                              size_t bytes) {
  static char content[8192];
  uint64_t length = copy_json(content + sizeof length, header);
  memcpy(content, &length, sizeof length);
  memcpy(content + sizeof length + length, data, bytes);
  write_file(name, content, sizeof length + length + bytes);
}

/* Writes a safetensors file of float32 scalars, whose values count up from `first`. */
static void write_numbers(const char *name, const char *metadata, float first,
                          const char *const *names) {
  char header[2048];
  float values[16];
  size_t count = 0;
  int used = snprintf(header, sizeof header, "{'__metadata__':{%s}", metadata);
  for (; names[count]; count++) {
    values[count] = first + (float)count;
    used += snprintf(header + used, sizeof header - (size_t)used,
                     ",'%s':{'dtype':'F32','shape':[],'data_offsets':[%zu,%zu]}", names[count],
                     4 * count, 4 * count + 4);
  }
  snprintf(header + used, sizeof header - (size_t)used, "}");
  write_safetensors(name, header, values, count * sizeof *values);
}

static void file_has(const char *const *names) { write_numbers("model.safetensors", "", 1, names); }

/* ---- Models. */

static void model_has(const char *const *names) {
  OK(halay_optimizer_destroy(optimizer));
  OK(halay_optimizer_create(context, "sgd", NULL, &optimizer));
  for (; *names; names++) OK(halay_optimizer_add(optimizer, *names, HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
}

static halay_status load(const halay_weights_options *options) {
  logged[0] = '\0';
  return halay_optimizer_load_weights(optimizer, folder, options);
}

static void assert_weights(const float *expected, size_t count) {
  assert_int_equal(halay_optimizer_param_count(optimizer), count);
  for (size_t i = 0; i < count; i++) {
    float value = 0;
    get_floats(optimizer, &value, halay_param_data(halay_optimizer_param(optimizer, i)), HALAY_F32,
               1);
    NEAR(value, expected[i], 0);
  }
}

static void assert_logged(const char *text) {
  assert_int_equal(strstr(logged, text) != NULL, rank == 0);
}

static void keep_message(void *user, halay_log_level level, const char *message) {
  (void)user;
  (void)level;
  snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s\n", message);
}

static const char *device_name = "cpu";
static halay_context *usual;

static int set_up(void **state) {
  (void)state;
  usual = context;
  optimizer = NULL;
  scratch_make(folder);
  return halay_init(
      &(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device_name, .log = keep_message},
      &context);
}

static int tear_down(void **state) {
  (void)state;
  OK(halay_shutdown(context));
  context = usual;
  scratch_remove(folder);
  return 0;
}

/* ---- Which files. */

TEST(the_single_file_comes_before_an_index) {
  model_has(NAMES("a", "b"));
  write_json("model.safetensors.index.json", "{'weight_map':{'a':'one','b':'two'}}");
  file_has(NAMES("a", "b"));
  OK(load(NULL));
  write_numbers("one", "", 10, NAMES("a"));
  write_numbers("two", "", 20, NAMES("b"));
  OK(load(NULL));
  HOLDS(1, 2);
  OK(halay_optimizer_load_weights(optimizer, in_folder("model.safetensors.index.json"), NULL));
  HOLDS(10, 20);
}

TEST(shards_are_matched_as_one_file_is) {
  model_has(NAMES("base.h.0.w", "base.h.1.w", "head"));
  write_numbers("one", "", 10, NAMES("h.0.w", "h.1.w"));
  write_numbers("two", "", 20, NAMES("h.1.w"));
  write_json("model.safetensors.index.json",
             "{'metadata':{'total_size':12,'head':'h.0.w'},"
             "'weight_map':{'h.0.w':'one','h.1.w':'two','h.2.w':'absent'}}");
  REFUSED(load(NULL), "has tensor 'h.2.w', which the model lacks");
  OK(load(WITH(.allows_extra = true)));
  HOLDS(10, 20, 10);
  model_has(NAMES("a"));
  static const char *const cases[][2] = {
      {"{'weight_map':{'a':'one'}}", "one has no tensor 'a', though its index says so"},
      {"{'weight_map':{'a':'../one'}}", "outside its folder"},
      {"{'weight_map':{'a':1}}", "names no file for tensor 'a'"},
      {"{'weight_map':['a']}", "no object named weight_map"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    write_json("model.safetensors.index.json", cases[i][0]);
    REFUSED(load(WITH(.allows_missing = true)), cases[i][1]);
  }
}

/* ---- Which tensors. */

TEST(more_or_larger_layers_are_refused_unless_allowed) {
  static const char *const cases[][2] = {{"h.0.w", "h.1.w"},           {"h.0.w", "h.0.q_norm.w"},
                                         {"fc1/kernel", "fc2/kernel"}, {"0.weight", "2.weight"},
                                         {"fc.weight", "fc.bias"},     {"attn.weight", "attn.bias"},
                                         {"h.0.w", "h.0.c_attn.bias"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    model_has(NAMES(cases[i][0]));
    file_has(NAMES(cases[i][0], cases[i][1]));
    REFUSED(load(NULL), cases[i][1]);
    REFUSED(load(WITH(.allows_missing = true)), "allows_extra");
    HOLDS(0);
    OK(load(WITH(.allows_extra = true)));
    HOLDS(1);
  }
}

TEST(heads_and_constants_are_skipped) {
  model_has(NAMES("h.0.attn.c_attn.bias"));
  file_has(NAMES("h.0.attn.bias", "h.0.attn.masked_bias", "h.0.attn.c_attn.bias",
                 "h.0.rotary_emb.inv_freq", "pooler.weight", "pooler.bias"));
  OK(load(NULL));
  HOLDS(3);
  assert_logged("passed over 2 tensor(s) of modules that the model lacks, such as 'pooler.weight'");
}

TEST(a_base_models_prefix_is_found_on_either_side) {
  model_has(NAMES("transformer.wte.weight", "transformer.h.0.w", "score.weight"));
  file_has(NAMES("h.0.w", "wte.weight"));
  REFUSED(load(NULL), "has no tensor 'score.weight'");
  OK(load(WITH(.allows_missing = true)));
  HOLDS(2, 1, 0);
  assert_logged("its '*' are loaded as the model's 'transformer.*'");
  assert_logged("1 of the model's tensors are not in it, such as 'score.weight'");
  file_has(NAMES("score.weight", "wte.weight", "h.0.w"));
  OK(load(NULL));
  HOLDS(2, 3, 1);
  file_has(NAMES("module.wte.weight", "module.h.0.w", "module.score.weight", "other.h.1.w"));
  OK(load(WITH(.prefix = "module.")));
  HOLDS(1, 2, 3);

  model_has(NAMES("layer.0.LayerNorm.weight", "layer.0.LayerNorm.bias", "layer.0.w"));
  file_has(NAMES("cls.w", "bert.layer.0.LayerNorm.gamma", "bert.layer.0.LayerNorm.beta",
                 "bert.layer.0.w"));
  OK(load(NULL));
  HOLDS(2, 3, 4);
  file_has(NAMES("bert.layer.0.w", "bert.layer.1.w"));
  REFUSED(load(WITH(.allows_missing = true)), "has tensor 'bert.layer.1.w'");
}

TEST(an_ambiguous_prefix_is_not_guessed) {
  model_has(NAMES("w", "v"));
  file_has(NAMES("student.w", "student.v", "teacher.w", "teacher.v"));
  REFUSED(load(NULL), "prefix 'student.', but also with 'teacher.'");
  OK(load(WITH(.prefix = "teacher.")));
  HOLDS(3, 4);
  file_has(NAMES("w", "ema.w", "ema.v"));
  REFUSED(load(NULL), "has no tensor 'v'");

  model_has(NAMES("left.w", "left.v", "left.u", "right.w"));
  file_has(NAMES("w"));
  REFUSED(load(WITH(.allows_missing = true)), "prefix 'left.', but also with 'right.'");
  file_has(NAMES("left.w", "v", "u"));
  OK(load(WITH(.allows_missing = true, .allows_extra = true)));
  HOLDS(1, 0, 0, 0);
  file_has(NAMES("other"));
  REFUSED(load(WITH(.allows_missing = true)), "no tensor 'left.w'; among its names is other");
}

TEST(a_tie_in_the_metadata_is_followed) {
  write_numbers("model.safetensors", "'format':'pt','wte':'head'", 1, NAMES("head"));
  model_has(NAMES("wte"));
  OK(load(NULL));
  HOLDS(1);
  model_has(NAMES("wte", "head"));
  OK(load(NULL));
  HOLDS(1, 1);
}

TEST(an_output_layer_is_tied_only_if_the_config_says_so) {
  model_has(NAMES("transformer.wte.weight", "transformer.w", "lm_head.weight"));
  file_has(NAMES("w", "wte.weight"));
  static const char *const untied[] = {
      NULL, "{'lr':1}", "{'model_type':'gpt2','tie_word_embeddings':false}",
      "{'model_type':'llava','text_config':{'tie_word_embeddings':false}}"};
  for (size_t i = 0; i < COUNT(untied); i++) {
    if (untied[i]) write_json("config.json", untied[i]);
    REFUSED(load(NULL), "has no tensor 'lm_head.weight', and no config.json*'wte.weight'");
  }
  write_json("config.json", "{'model_type':'gpt2'}");
  OK(load(NULL));
  HOLDS(2, 1, 2);
  file_has(NAMES("w", "wte.weight", "other.wte.weight"));
  REFUSED(load(NULL), "has no tensor 'lm_head.weight'");
}

/* ---- Types, values and headers. */

TEST(an_infinity_does_not_hide_an_overflow) {
  enum { LENGTH = 600 };
  float values[LENGTH] = {-INFINITY, NAN, 1, [LENGTH - 1] = 1e5F};
  const char *header = "{'w':{'dtype':'F32','shape':[600],'data_offsets':[0,2400]}}";
  optimizer = one_typed_tensor("sgd", HALAY_F16, LENGTH, NULL);
  write_safetensors("model.safetensors", header, values, sizeof values);
  REFUSED(load(NULL), "'w' has values beyond the range of float16, such as 100000");
  values[1] = values[LENGTH - 1] = 65504;
  write_safetensors("model.safetensors", header, values, sizeof values);
  OK(load(NULL));
  float loaded[LENGTH];
  get_floats(optimizer, loaded, weights_of(optimizer, "w"), HALAY_F16, LENGTH);
  assert_memory_equal(loaded, values, sizeof values);
}

TEST(an_unreadable_tensor_is_an_error_only_if_the_model_needs_it) {
  write_safetensors(
      "model.safetensors",
      "{'__metadata__':{'note':'a\\u0000b','list':[1]},"
      "'h.0.w':{'dtype':'F32','shape':[],'data_offsets':[0,4]},"
      "'h.0.fp8':{'dtype':'F8_E4M3','shape':[4],'data_offsets':[4,8]},"
      "'h.0.count':{'dtype':'I32','shape':[],'data_offsets':[8,12]},"
      "'deep':{'dtype':'F32','shape':[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,0],'data_offsets':[12,12]},"
      "'wide':{'dtype':'F32','shape':[0,1099511627776],'data_offsets':[12,12]},"
      "'short':{'dtype':'F32','shape':[],'data_offsets':[12,12]},"
      "'a\\u0000b':{'dtype':'U8','shape':[0],'data_offsets':[12,12]}}",
      (float[]){5, 0, 0}, 12);
  model_has(NAMES("h.0.w"));
  OK(load(NULL));
  HOLDS(5);
  static const char *const cases[][2] = {
      {"h.0.fp8", "has the type F8_E4M3, which Halay cannot read"},
      {"deep", "has 18 dimensions"},
      {"short", "do not fit its shape"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    model_has(NAMES(cases[i][0]));
    REFUSED(load(NULL), cases[i][1]);
  }
}

TEST(a_header_past_the_limit_is_told_from_other_faults) {
  const uint64_t start[] = {101 << 20, '{'};
  model_has(NAMES("w"));
  write_file("model.safetensors", start, sizeof start);
  REFUSED(load(NULL), "is cut off inside its header");
  assert_int_equal(truncate(in_folder("model.safetensors"), 102 << 20), 0);
  REFUSED(load(NULL), "has a header of 105906176 bytes, but the limit is 100 MiB");
  write_json("model.safetensors", "<!DOCTYPE html>");
  REFUSED(load(NULL), "is not a safetensors file");
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      CASE(the_single_file_comes_before_an_index),
      CASE(shards_are_matched_as_one_file_is),
      CASE(more_or_larger_layers_are_refused_unless_allowed),
      CASE(heads_and_constants_are_skipped),
      CASE(a_base_models_prefix_is_found_on_either_side),
      CASE(an_ambiguous_prefix_is_not_guessed),
      CASE(a_tie_in_the_metadata_is_followed),
      CASE(an_output_layer_is_tied_only_if_the_config_says_so),
      CASE(an_infinity_does_not_hide_an_overflow),
      CASE(an_unreadable_tensor_is_an_error_only_if_the_model_needs_it),
      CASE(a_header_past_the_limit_is_told_from_other_faults),
  };
  if (argc > 1) device_name = argv[1];
  return run_job_on(device_name, tests, COUNT(tests));
}
