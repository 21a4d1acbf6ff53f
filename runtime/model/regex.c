/* regcomp copies what is repeated, so ((a{255}){255}){255} takes gigabytes. Its time also doubles
 * with each part that can match nothing in two ways, as (a?|b?) can, and with each anchor in a row.
 * So a pattern is measured first. Finding faults of syntax is left to regcomp. */
#include "runtime/model/regex.h"

#include "core/util.h"

#include <ctype.h>
#include <halay/param.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SIZE = 2048, TWO_WAYS_SIZE = 256, WORD_ANCHOR_SIZE = 64, ANCHOR_SIZE = 16 };

typedef struct measure {
  size_t size; /* in characters, with repeats written out */
  bool matches_empty, has_anchor;
} measure;

static const measure character = {1, false, false};
static const measure nothing = {0, true, false};

typedef struct parser {
  const char *at;
  char unknown_escape;
} parser;

static measure either(measure a, measure b) {
  return (measure){a.size + b.size + (a.matches_empty && b.matches_empty ? TWO_WAYS_SIZE : 0),
                   a.matches_empty || b.matches_empty, a.has_anchor || b.has_anchor};
}

static measure both(measure a, measure b) {
  return (measure){a.size + b.size, a.matches_empty && b.matches_empty,
                   a.has_anchor || b.has_anchor};
}

static void skip_brackets(parser *self) {
  const char *at = self->at + (*self->at == '^');
  for (at += *at == ']'; *at && *at != ']'; at++) {
    const char *end = at[0] == '[' && at[1] && strchr(":.=", at[1])
                          ? strstr(at + 2, (char[]){at[1], ']', '\0'})
                          : NULL;
    if (end) at = end + 1;
  }
  self->at = at + (*at != '\0');
}

static measure read_alternatives(parser *self, bool is_group);

// NOLINTNEXTLINE(misc-no-recursion): the pattern's length bounds the depth.
static measure read_atom(parser *self) {
  char first = *self->at++;
  if (first == '(') return read_alternatives(self, true);
  if (first == '^' || first == '$') return (measure){ANCHOR_SIZE, true, true};
  if (first == '[') skip_brackets(self);
  if (first != '\\' || !*self->at) return character;
  char escaped = *self->at++;
  if (isalnum((unsigned char)escaped) && !strchr("bBsSwW", escaped)) self->unknown_escape = escaped;
  return strchr("bB<>`'", escaped) ? (measure){WORD_ANCHOR_SIZE, true, true} : character;
}

static size_t read_count(parser *self, size_t if_absent) {
  char *end = NULL;
  if (!isdigit((unsigned char)*self->at)) return if_absent;
  size_t count = min_size(strtoul(self->at, &end, 10), MAX_SIZE + 1);
  self->at = end;
  return count;
}

static measure read_repeat(parser *self, measure atom) {
  char kind = *self->at++;
  size_t least = kind == '{' ? read_count(self, 0) : kind == '+';
  size_t most = least + 1; /* with no upper limit, regcomp adds one copy that loops */
  if (kind == '{') {
    bool has_comma = *self->at == ',';
    self->at += has_comma;
    most = has_comma ? max_size(read_count(self, most), least) : least;
    self->at += *self->at == '}';
  }
  measure optional = either(atom, nothing);
  size_t size = least * atom.size + (most - least) * optional.size;
  if (kind != '?' && atom.matches_empty && atom.has_anchor) size = MAX_SIZE + 1;
  /* regcomp builds an atom once even if it is repeated zero times. */
  return (measure){min_size(max_size(size, atom.size), MAX_SIZE + 1),
                   least == 0 || atom.matches_empty, atom.has_anchor};
}

// NOLINTNEXTLINE(misc-no-recursion)
static measure read_alternatives(parser *self, bool is_group) {
  measure whole = {0};
  for (;;) {
    measure branch = nothing;
    while (*self->at && *self->at != '|' && !(is_group && *self->at == ')')) {
      measure piece = read_atom(self);
      while (*self->at && strchr("*+?{", *self->at)) piece = read_repeat(self, piece);
      branch = both(branch, piece);
    }
    whole = either(whole, branch);
    whole.size = max_size(whole.size, 1);
    if (!*self->at || *self->at++ == ')') return whole;
  }
}

static halay_status check(const char *pattern) {
  if (!*pattern) return FAIL(HALAY_ERROR_ARGUMENT, "a pattern is empty; '.*' matches every name");
  /* regcomp recurses on nesting, so the length bounds its stack. */
  if (strlen(pattern) > HALAY_MAX_NAME_BYTES)
    return FAIL(HALAY_ERROR_ARGUMENT, "pattern '%.60s...' is longer than %d bytes", pattern,
                HALAY_MAX_NAME_BYTES);
  parser reading = {pattern, '\0'};
  size_t size = read_alternatives(&reading, false).size;
  /* regcomp would take \d for the letter d, and a back-reference can take exponential time. */
  if (reading.unknown_escape)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "pattern '%s' has \\%c, which POSIX extended expressions lack%s", pattern,
                reading.unknown_escape, reading.unknown_escape == 'd' ? "; write [0-9]" : "");
  if (size <= MAX_SIZE) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT,
              "pattern '%s' is too large: with its repeats written out it may have %d characters, "
              "and anchors and repeats of what can match nothing count as many",
              pattern, MAX_SIZE);
}

halay_status regex_compile(regex_t *compiled, const char *pattern, int flags) {
  TRY(check(pattern));
  int error = regcomp(compiled, pattern, REG_EXTENDED | REG_NOSUB | flags);
  if (!error) return HALAY_OK;
  if (error == REG_ESPACE) return OUT_OF_MEMORY("name patterns");
  char reason[128];
  regerror(error, compiled, reason, sizeof reason);
  return FAIL(HALAY_ERROR_ARGUMENT, "pattern '%s' is not a POSIX extended expression: %s", pattern,
              reason);
}
