/* The CSV log. It has a row for each value, so metrics may come and go, and a resumed run can
 * append. */
#include "callbacks/metric_file.h"

#include "core/os/files.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADER "when,epoch,step,metric,value"

static void write_header(FILE *file) { fputs(HEADER "\n", file); }

/* This is enough for a name of the greatest length that is all quotes, and the other fields. */
enum { MAX_ROW_BYTES = 2 * HALAY_MAX_NAME_BYTES + 128 };

/* A crash may have left only the start of the header. */
static halay_status check_header(FILE *file, const char *path) {
  char start[sizeof HEADER + 3] = ""; /* with room for a byte-order mark */
  size_t bytes = fread(start, 1, sizeof start - 1, file);
  if (strstr(start, HEADER) || (bytes < sizeof HEADER && memcmp(start, HEADER, bytes) == 0))
    return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s exists, and does not start with " HEADER "; choose another file", path);
}

/* An editor may leave a whole last row with no line end, and a crash may leave part of one. */
static halay_status repair_last_row(const halay_context *context, FILE *file, const char *path) {
  off_t bytes = 0;
  off_t whole_bytes = 0;
  bool is_quoted = false;
  int fields = 0; /* how many fields of the last row have begun, not counting its first */
  int previous = 0;
  if (fseek(file, 0, SEEK_SET) != 0) return CANNOT("read", path);
  for (int byte = 0; (byte = getc_unlocked(file)) != EOF;) {
    bytes++;
    is_quoted ^= byte == '"';
    fields += previous == ',';
    previous = is_quoted ? 0 : byte;
    if (is_quoted || (byte != '\n' && byte != '\r')) continue;
    whole_bytes = bytes;
    fields = 0;
  }
  if (ferror(file)) return CANNOT("read", path);
  if (whole_bytes == bytes) return HALAY_OK;
  if (fields == 4 && (whole_bytes > 0 || bytes >= (off_t)strlen(HEADER)))
    return fputc('\n', file) != EOF && fflush(file) == 0 ? HALAY_OK : CANNOT("write", path);
  if (bytes - whole_bytes > MAX_ROW_BYTES)
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s has a row that never ends, at byte %lld; mend it, or choose another file",
                path, (long long)whole_bytes);
  char partial_row[MAX_ROW_BYTES + 1] = "";
  if (pread(fileno(file), partial_row, MAX_ROW_BYTES, whole_bytes) < 0) return CANNOT("read", path);
  if (truncate(path, whole_bytes) != 0) return CANNOT("write", path);
  LOG_ONCE(context, HALAY_LOG_WARNING, "%.1000s ended in an unfinished row, which was removed: %s",
           path, partial_row);
  return HALAY_OK;
}

static halay_status prepare_to_append(const halay_context *context, const char *path) {
  struct stat about;
  if (stat(path, &about) != 0 || !S_ISREG(about.st_mode)) return HALAY_OK;
  FILE *file = fopen(path, "r+e");
  if (!file) return CANNOT("write", path);
  halay_status status = check_header(file, path);
  if (status == HALAY_OK) status = repair_last_row(context, file, path);
  fclose(file);
  return status;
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
  static const metric_format csv = {write_header, NULL, write_row};
  REQUIRE(callbacks);
  REQUIRE(path);
  const halay_context *context = callbacks->last_event.context;
  if (halay_rank(context) == 0) TRY(prepare_to_append(context, path));
  return metric_file_add(callbacks, &csv, path, every_steps);
}
