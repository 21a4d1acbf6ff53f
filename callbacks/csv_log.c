/* A row for each value, so that metrics may come and go, and a resumed run can append. */
#include "callbacks/metric_file.h"

#include "core/files.h"

#include <inttypes.h>
#include <unistd.h>

#define HEADING "when,epoch,step,metric,value"

static void write_heading(FILE *file) { fputs(HEADING "\n", file); }

static halay_status check_is_ours(const char *path) {
  int file = -1;
  uint64_t bytes = 0;
  char start[sizeof HEADING + 3] = ""; /* with room for a byte-order mark */
  if (file_open(path, &file, &bytes) != HALAY_OK) return HALAY_OK;
  file_read_at(file, path, 0, start, sizeof start - 1);
  close(file);
  if (bytes == 0 || strstr(start, HEADING)) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s exists, and does not start with " HEADING "; choose another file", path);
}

/* A spreadsheet would run a name that starts like a formula. */
static void write_text(FILE *file, const char *text) {
  bool is_formula = strchr("=+-@\t\r", text[0]);
  bool needs_quotes = is_formula || strpbrk(text, ",;\"\r\n\t");
  if (needs_quotes) fputs(is_formula ? "\"'" : "\"", file);
  for (; *text; text++) {
    if (*text == '"') fputc('"', file);
    fputc(*text, file);
  }
  if (needs_quotes) fputc('"', file);
}

static void write_row(FILE *file, const halay_event *event, const char *when, const char *name,
                      double value) {
  char number[NUMBER_BYTES];
  fprintf(file, "%s,%" PRId64 ",%" PRId64 ",", when, event->epoch, event->steps_taken);
  write_text(file, name);
  fprintf(file, ",%s\n", format_number(value, number));
}

halay_status halay_callbacks_add_csv_log(halay_callbacks *callbacks, const char *path,
                                         int64_t every_steps) {
  static const metric_format csv = {write_heading, NULL, write_row};
  REQUIRE(callbacks);
  REQUIRE(path);
  if (halay_rank(callbacks->where.context) == 0) TRY(check_is_ours(path));
  return metric_file_add(callbacks, &csv, path, every_steps);
}
