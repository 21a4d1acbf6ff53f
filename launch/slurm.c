#include "launch/slurm.h"

#include "cli/outcome.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char nodes_variable[] = "SLURM_JOB_NODELIST";
static const char tasks_variable[] = "SLURM_TASKS_PER_NODE";

static const char *value_of(const char *variable) {
  const char *text = getenv(variable);
  return text ? text : "";
}

bool is_in_slurm(void) { return *value_of(nodes_variable); }

static bool take_number(char **text, long *number) {
  if (!isdigit((unsigned char)**text)) return false;
  *number = strtol(*text, text, 10);
  return *number < 1000000000;
}

/* Adds a name for each number in the pattern's first brackets, as in "gpu[01-03,7]-ib". */
static bool expand_first_range(char *pattern, words *result) {
  char *cursor = strchr(pattern, '[');
  const char *closing = strchr(pattern, ']');
  if (!cursor || !closing) {
    words_add(result, "%s", pattern);
    return !cursor && !closing;
  }
  int prefix = (int)(cursor - pattern);
  do {
    const char *digits = ++cursor;
    long first = 0;
    if (!take_number(&cursor, &first)) return false;
    int width = (int)(cursor - digits);
    long last = first;
    if (*cursor == '-' && (cursor++, !take_number(&cursor, &last) || last < first)) return false;
    for (long number = first; number <= last; number++) {
      if (result->count == MAX_HOSTS) return false;
      words_add(result, "%.*s%0*ld%s", prefix, pattern, width, number, closing + 1);
    }
  } while (*cursor == ',');
  return cursor == closing;
}

static bool expand(const char *list, words *names) {
  int depth = 0;
  for (const char *start = list, *end = list; *start; end++) {
    depth += (*end == '[') - (*end == ']');
    if (*end && (*end != ',' || depth > 0)) continue;
    words_add(names, "%.*s", (int)(end - start), start);
    start = end + (*end == ',');
  }
  bool is_good = true;
  for (bool has_ranges = true; is_good && has_ranges;) {
    words expanded = {0};
    has_ranges = false;
    for (size_t i = 0; is_good && i < names->count; i++) {
      has_ranges |= strchr(names->items[i], '[') != NULL;
      is_good = expand_first_range(names->items[i], &expanded);
    }
    words_clear(names);
    *names = expanded;
  }
  return is_good;
}

/* "4(x2),3" */
static bool read_tasks(hosts *list) {
  char *cursor = (char *)value_of(tasks_variable);
  size_t filled = 0;
  do {
    long tasks = 0;
    long times = 1;
    if (!take_number(&cursor, &tasks) || tasks > MAX_SLOTS) return false;
    if (starts_with(cursor, "(x")) {
      cursor += 2;
      if (!take_number(&cursor, &times) || *cursor++ != ')') return false;
    }
    if ((size_t)times > list->count - filled) return false;
    while (times-- > 0) list->items[filled++].slots = (int)tasks;
  } while (*cursor++ == ',');
  return cursor[-1] == '\0' && filled == list->count;
}

bool slurm_find_hosts(hosts *list, bool counts_tasks) {
  words names = {0};
  bool is_given = list->count > 0;
  bool is_good = expand(value_of(nodes_variable), &names);
  for (size_t i = 0; is_good && i < names.count; i++) {
    is_good = is_given || hosts_add(list, names.items[i], SLOTS_UNSTATED);
    host *found = hosts_find(list, names.items[i]);
    if (found) found->is_allocated = true;
  }
  words_clear(&names);
  if (!is_good)
    return refuse("%s is '%.200s', which is not a list of up to %d hosts", nodes_variable,
                  value_of(nodes_variable), MAX_HOSTS);
  /* A job that asked for no tasks is said to have one for each CPU. */
  bool has_tasks = *value_of("SLURM_NTASKS") || *value_of("SLURM_NTASKS_PER_NODE");
  return is_given || !counts_tasks || !has_tasks || read_tasks(list) ||
         refuse("%s is '%.200s', which does not fit the job's %zu host(s)", tasks_variable,
                value_of(tasks_variable), list->count);
}

void slurm_add_remote_shell(words *command, const host *target) {
  /* These would cut the step down to what one task is due. */
  static const char *const limits[] = {
      "SLURM_CPUS_PER_TASK",   "SRUN_CPUS_PER_TASK",   "SLURM_GPUS_PER_TASK",
      "SLURM_TRES_PER_TASK",   "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_NODE",
      "SLURM_NTASKS_PER_TRES", "SLURM_GPUS",           "SLURM_TRES_BIND"};
  words_add(command, "env");
  for (size_t i = 0; i < sizeof limits / sizeof limits[0]; i++)
    if (getenv(limits[i])) WORDS_ADD(command, "-u", limits[i]);
  WORDS_ADD(command, "srun", "--nodes=1", "--ntasks=1", "--overlap", "--whole", "--cpu-bind=none",
            "--mpi=none", "--export=ALL", "--quiet");
  words_add(command, "--nodelist=%s", target->name);
}
