#include "launch/hosts/hostfile.h"

#include "cli/errors.h"
#include "core/text_file.h"
#include "launch/common/strings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_MIB = 16 };

/* A file that a spreadsheet saved has quoted fields, separated by commas or semicolons. */
static const char separators[] = " \t\v\f\",;";

typedef struct entry {
  int slots, max_slots;
  const char *user;
} entry;

static bool parse_slots(const char *text, int *slots) {
  if (*slots != SLOTS_AUTO) return fail("the slots are given twice");
  char *end = NULL;
  long number = strtol(text, &end, 10);
  if (!isdigit((unsigned char)*text) || *end || number > MAX_SLOTS)
    return fail("the slots are '%.40s', but must be a whole number up to %d", text, MAX_SLOTS);
  *slots = (int)number;
  return true;
}

static bool is_among(const char *key, const char *const *names) {
  while (*names && strcasecmp(key, *names) != 0) names++;
  return *names;
}
#define IS_AMONG(key, ...) is_among(key, (const char *const[]){__VA_ARGS__, NULL})

static bool parse_field(char *field, entry *result) {
  char *value = field;
  strsep(&value, "=");
  if (!value && isdigit((unsigned char)*field)) return parse_slots(field, &result->slots);
  if (!value)
    return fail("cannot make sense of '%.40s' after the host; write one host a line, as HOST "
                "slots=N or HOST:N",
                field);
  if (IS_AMONG(field, "slots", "slot", "cpu", "count")) return parse_slots(value, &result->slots);
  if (IS_AMONG(field, "max_slots", "max-slots")) return parse_slots(value, &result->max_slots);
  if (IS_AMONG(field, "user", "username")) {
    result->user = value;
    return true;
  }
  /* These two fields of MPICH's are ignored, since halayrun chooses bindings and interfaces. */
  return IS_AMONG(field, "binding", "ifhn") ||
         fail("'%.40s' is not known; write HOST slots=N or HOST:N", field);
}

/* Turns no-break spaces into plain spaces, and removes the spaces around '=' and ':'. */
static void normalize_spaces(char *line) {
  for (char *space = line; (space = strstr(space, "\xc2\xa0"));) memset(space, ' ', 2);
  char *to = line;
  for (const char *from = line; *from; from++) {
    char next = from[strspn(from, " \t")];
    bool is_beside_operator = (next && strchr("=:", next)) || (to > line && strchr("=:", to[-1]));
    if (!isblank((unsigned char)*from) || !is_beside_operator) *to++ = *from;
  }
  *to = '\0';
}

static bool parse_entry(host_list *self, char *line) {
  normalize_spaces(line);
  char *rest = NULL;
  char *count = strtok_r(line, separators, &rest);
  if (!count) return true;
  const char *name = strsep(&count, ":");
  entry found = {SLOTS_AUTO, SLOTS_AUTO, NULL};
  if (count && strchr(count, ':') && !strchr(count, '='))
    return fail("'%.40s:%.40s' is not HOST:N; give an IPv6 host by name", name, count);
  for (char *field = NULL; (field = strsep(&count, ":"));)
    if (!(strchr(field, '=') ? parse_field(field, &found) : parse_slots(field, &found.slots)))
      return false;
  char *binding = rest ? strstr(rest, "binding=") : NULL; /* its value may have commas */
  if (binding) memset(binding, ' ', strcspn(binding, " \t"));
  for (char *field = NULL; (field = strtok_r(NULL, separators, &rest));)
    if (!parse_field(field, &found)) return false;
  if (found.slots == SLOTS_AUTO) found.slots = found.max_slots;
  if (found.max_slots != SLOTS_AUTO && found.slots > found.max_slots)
    return fail("slots=%d is more than max_slots=%d", found.slots, found.max_slots);
  char *user_at_host =
      found.user ? format_string("%s@%s", found.user, name) : format_string("%s", name);
  bool is_added = host_list_add(self, user_at_host, found.slots);
  free(user_at_host);
  return is_added;
}

static bool refuse_with_location(const char *place, size_t line) {
  char *reason = format_string("%s", halay_last_error());
  if (line > 0)
    (void)fail("%s, line %zu: %s", place, line, reason);
  else
    (void)fail("%s: %s", place, reason);
  free(reason);
  return false;
}

/* If the list counts slots by repeating names, then a name that appears once has one slot. */
static void finish_list(host_list *self) {
  size_t kept = 0;
  for (size_t i = 0; i < self->count; i++) {
    if (self->has_repeats && self->items[i].slots == SLOTS_AUTO) self->items[i].slots = 1;
    if (self->items[i].slots != 0) self->items[kept++] = self->items[i];
  }
  self->count = kept;
}

static bool check_not_empty(const host_list *self, const char *origin) {
  return self->count > 0 || fail("%s names no host with a slot", origin);
}

bool hostfile_parse_list(host_list *self, const char *list) {
  char *text = format_string("%s", list);
  bool ok = true;
  for (char *rest = text; ok && rest;)
    ok = parse_entry(self, strsep(&rest, ",")) || refuse_with_location("-H", 0);
  free(text);
  finish_list(self);
  return ok && check_not_empty(self, "-H");
}

bool hostfile_read_any(host_list *self, const char *path, const char *origin) {
  char *text = NULL;
  if (text_file_read(path, MAX_FILE_MIB, &text) != HALAY_OK)
    return origin != path && refuse_with_location(origin, 0);
  bool ok = true;
  char *rest = text;
  for (size_t number = 1; ok && rest; number++) {
    char *line = strsep(&rest, "\n");
    line[strcspn(line, "#\x1a")] = '\0';
    ok = parse_entry(self, line) || refuse_with_location(origin, number);
  }
  free(text);
  finish_list(self);
  return ok;
}

bool hostfile_read(host_list *self, const char *path) {
  return hostfile_read_any(self, path, path) && check_not_empty(self, path);
}
