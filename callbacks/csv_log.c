/* A row for each value, so that metrics may come and go, and a resumed run can append. */
#include "callbacks/metric_file.h"

#include <inttypes.h>
#include <string.h>

static void write_heading(FILE *file) { fputs("when,epoch,step,metric,value\n", file); }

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
  fprintf(file, "%s,%" PRId64 ",%" PRId64 ",", when, event->epoch, event->steps);
  write_text(file, name);
  fprintf(file, ",%s\n", format_number(value, number));
}

halay_status halay_callbacks_add_csv_log(halay_callbacks *callbacks, const char *path,
                                         int64_t every_steps) {
  static const metric_format csv = {write_heading, NULL, write_row};
  REQUIRE(callbacks);
  REQUIRE(path);
  return metric_file_add(callbacks, &csv, path, every_steps);
}
