/* halay_schedule_load: reads a halay_schedule_config from a JSON file. */
#include "core/json.h"
#include "core/names.h"
#include "core/util.h"
#include "runtime/optimizers/schedules/factory.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The first pointer that is set after `name` gives the field's type. */
typedef struct field {
  const char *name;
  const char **text;
  double *number;
  int64_t *count;
  bool *flag;
  json_t **object;
  const double **list; /* allocated by read_list */
  size_t *list_length;
} field;

/* The size limit is low because parsed JSON can take 160 times the memory of its text. */
enum { MAX_FIELDS = 8, MAX_FILE_MIB = 1 };

/* Returns `at` itself if no comment starts there, or if the comment is never closed. */
static char *end_of_comment(char *at) {
  if (at[0] == '#' || strncmp(at, "//", 2) == 0) return strchrnul(at, '\n');
  char *end = strncmp(at, "/*", 2) == 0 ? strstr(at + 2, "*/") : NULL;
  return end ? end + 2 : at;
}

/* Replaces comments and trailing commas by spaces, so Jansson's errors keep their line numbers.
 * json-c would accept both itself, but it also accepts a key twice, clamps an integer that does not
 * fit, and in version 0.16 crashes when memory runs out. */
static void blank_comments_and_trailing_commas(char *text) {
  char *previous = text;
  for (char *at = text; *at;) {
    char *end = end_of_comment(at);
    if (end > at) {
      for (; at < end; at++) *at = *at == '\n' ? '\n' : ' ';
      continue;
    }
    if ((*at == '}' || *at == ']') && *previous == ',') *previous = ' ';
    if (!isspace((unsigned char)*at)) previous = at;
    if (*at == '"')
      for (at++; *at && *at != '"'; at++) at += at[0] == '\\' && at[1];
    at += *at != '\0';
  }
}

static halay_status expect(const field *one, bool is_right, const char *kind) {
  return is_right ? HALAY_OK : FAIL(HALAY_ERROR_ARGUMENT, "%s must be %s", one->name, kind);
}

static halay_status read_list(const field *one, json_t *value) {
  TRY(expect(one, json_is_array(value), "a list of numbers"));
  size_t length = *one->list_length = json_array_size(value);
  double *numbers = calloc(length + 1, sizeof *numbers);
  if (!numbers) return OUT_OF_MEMORY("a schedule");
  *one->list = numbers;
  for (size_t i = 0; i < length; i++) {
    TRY(expect(one, json_is_number(json_array_get(value, i)), "a list of numbers"));
    numbers[i] = json_number_value(json_array_get(value, i));
  }
  return HALAY_OK;
}

static halay_status read_field(const field *one, json_t *value) {
  double number = json_number_value(value);
  if (one->list) return read_list(one, value);
  if (one->text) {
    *one->text = json_string_value(value);
    return expect(one, json_is_string(value), "text, in quotes");
  }
  if (one->flag) {
    *one->flag = json_is_true(value);
    return expect(one, json_is_boolean(value), "true or false");
  }
  if (one->object) {
    *one->object = value;
    return expect(one, json_is_object(value), "an object, in braces");
  }
  if (one->number) {
    *one->number = number;
    return expect(one, json_is_number(value), "a number");
  }
  TRY(expect(one, number >= 1 && number <= 1e18 && number == floor(number),
             "a whole number from 1 to 1e18"));
  *one->count = (int64_t)number;
  return HALAY_OK;
}

/* A field's name may be in any case, and null is the same as leaving it out. */
static halay_status read_fields(json_t *object, const char *what, const field *fields,
                                size_t count) {
  const char *names[MAX_FIELDS];
  bool is_read[MAX_FIELDS] = {0};
  FOR_EACH_KEY(key, object) {
    json_t *value = json_object_get(object, key);
    const char *name = key;
    size_t index = 0;
    for (size_t i = 0; i < count; i++) {
      names[i] = fields[i].name;
      if (strcasecmp(key, names[i]) == 0) name = names[i];
    }
    TRY(names_find(what, name, names, count, &index));
    if (is_read[index]) return FAIL(HALAY_ERROR_ARGUMENT, "%s is given twice", name);
    is_read[index] = true;
    if (!json_is_null(value)) TRY(read_field(&fields[index], value));
  }
  return HALAY_OK;
}

static halay_status read_config(json_t *root, halay_schedule_config *config) {
  json_t *params = NULL;
  json_t *warmup = NULL;
  const field at_top[] = {{"name", .text = &config->name},
                          {"params", .object = &params},
                          {"global_batch_size", .count = &config->global_batch_size},
                          {"updates_per_epoch", .count = &config->updates_per_epoch},
                          {"factor", .number = &config->factor},
                          {"warmup", .object = &warmup},
                          {"staircase", .flag = &config->staircase}};
  const field in_params[] = {
      {"initial_learning_rate", .number = &config->initial_learning_rate},
      {"epochs_to_total_decay", .number = &config->epochs_to_total_decay},
      {"end_learning_rate_ratio", .number = &config->end_learning_rate_ratio},
      {"power", .number = &config->power},
      {"boundaries", .list = &config->boundaries, .list_length = &config->boundary_count},
      {"values", .list = &config->values, .list_length = &config->value_count}};
  const field in_warmup[] = {{"warmup_mode", .text = &config->warmup_mode},
                             {"warmup_epochs", .number = &config->warmup_epochs}};
  TRY(read_fields(root, "field", at_top, LENGTH(at_top)));
  TRY(read_fields(params, "field of params", in_params, LENGTH(in_params)));
  return read_fields(warmup, "field of warmup", in_warmup, LENGTH(in_warmup));
}

halay_status halay_schedule_load(const char *path, int64_t global_batch_size,
                                 int64_t updates_per_epoch, halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  REQUIRE(path);
  char *text = NULL;
  TRY(json_file_read_text(path, MAX_FILE_MIB, &text));
  blank_comments_and_trailing_commas(text);
  json_auto_t *root = NULL;
  halay_status status = json_parse_object(path, text, strlen(text), &root);
  free(text);
  TRY(status);
  halay_schedule_config config = {.factor = 1,
                                  .initial_learning_rate = NAN,
                                  .epochs_to_total_decay = NAN,
                                  .end_learning_rate_ratio = NAN,
                                  .power = NAN,
                                  .warmup_epochs = NAN};
  status = read_config(root, &config);
  if (global_batch_size != 0) config.global_batch_size = global_batch_size;
  if (updates_per_epoch != 0) config.updates_per_epoch = updates_per_epoch;
  if (status == HALAY_OK) status = schedule_from_config(&config, schedule);
  free((void *)config.boundaries);
  free((void *)config.values);
  return prefix_error(path, status);
}
