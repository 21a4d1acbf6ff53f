#include "launch/hosts/slurm.h"

#include "cli/errors.h"
#include "launch/common/process.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char nodes_variable[] = "SLURM_JOB_NODELIST";
static const char tasks_variable[] = "SLURM_TASKS_PER_NODE";

typedef struct node_group {
  char *nodes; /* as in "g[1-2]" */
  int gpus;    /* on each of those nodes */
} node_group;

/* What scontrol says of this process's job. */
static struct {
  node_group *groups;
  size_t group_count;
  bool asks_gpus_in_all, asks_gpus_per_node;
  strlist other_gres; /* the generic resources, such as network cards, asked for on each node */
} this_job;

static const char *env_or_empty(const char *variable) {
  const char *text = getenv(variable);
  return text ? text : "";
}

bool is_in_slurm(void) { return *env_or_empty(nodes_variable); }

static bool take_number(char **text, long *number) {
  if (!isdigit((unsigned char)**text)) return false;
  *number = strtol(*text, text, 10);
  return *number < 1000000000;
}

/* Adds a name for each number in the pattern's first brackets, as in "gpu[01-03,7]-ib". */
static bool expand_first_range(char *pattern, strlist *result) {
  char *cursor = strchr(pattern, '[');
  const char *closing = strchr(pattern, ']');
  if (!cursor || !closing) {
    strlist_add(result, "%s", pattern);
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
      strlist_add(result, "%.*s%0*ld%s", prefix, pattern, width, number, closing + 1);
    }
  } while (*cursor == ',');
  return cursor == closing;
}

static bool expand_nodelist(const char *list, strlist *names) {
  int depth = 0;
  for (const char *start = list, *end = list; *start; end++) {
    depth += (*end == '[') - (*end == ']');
    if (*end && (*end != ',' || depth > 0)) continue;
    strlist_add(names, "%.*s", (int)(end - start), start);
    start = end + (*end == ',');
  }
  bool ok = true;
  for (bool has_ranges = true; ok && has_ranges;) {
    strlist expanded = {0};
    has_ranges = false;
    for (size_t i = 0; ok && i < names->count; i++) {
      has_ranges |= strchr(names->items[i], '[') != NULL;
      ok = expand_first_range(names->items[i], &expanded);
    }
    strlist_clear(names);
    *names = expanded;
  }
  return ok;
}

/* Parses SLURM_TASKS_PER_NODE, such as "4(x2),3". */
static bool read_tasks(host_list *list) {
  char *cursor = (char *)env_or_empty(tasks_variable);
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

bool slurm_find_hosts(host_list *list, bool counts_tasks) {
  strlist names = {0};
  bool is_given = list->count > 0;
  bool ok = expand_nodelist(env_or_empty(nodes_variable), &names);
  for (size_t i = 0; ok && i < names.count; i++) {
    ok = is_given || host_list_add(list, names.items[i], SLOTS_AUTO);
    host_spec *found = host_list_find(list, names.items[i]);
    if (found) found->is_allocated = true;
  }
  strlist_clear(&names);
  if (!ok)
    return fail("%s is '%.200s', which is not a list of up to %d hosts", nodes_variable,
                env_or_empty(nodes_variable), MAX_HOSTS);
  /* If the job asked for no tasks, SLURM_TASKS_PER_NODE gives one for each CPU, and is ignored. */
  bool has_tasks = *env_or_empty("SLURM_NTASKS") || *env_or_empty("SLURM_NTASKS_PER_NODE");
  return is_given || !counts_tasks || !has_tasks || read_tasks(list) ||
         fail("%s is '%.200s', which does not fit the job's %zu host(s)", tasks_variable,
              env_or_empty(tasks_variable), list->count);
}

/* Returns 3 for "gpu:a100:2(IDX:0,3),nic:1(IDX:0),gpu:1(IDX:2)". */
static int count_gpus(char *gres) {
  int count = 0;
  while (gres) {
    char *item = strsep(&gres, ",");
    item[strcspn(item, "(")] = '\0';
    if (starts_with(item, "gpu:")) count += (int)strtol(strrchr(item, ':') + 1, NULL, 10);
  }
  return count;
}

/* Parses a line such as "Nodes=g[1-2] CPU_IDs=0-7 Mem=64 GRES=gpu:2(IDX:0-1)". */
static void read_node_group(char *line, host_list *list) {
  char *gres = strstr(line, " GRES=");
  if (!starts_with(line, "Nodes=") || !gres) return;
  const char *nodes = strchr(line, '=') + 1;
  node_group group = {.nodes = format_string("%.*s", (int)strcspn(nodes, " "), nodes),
                      .gpus = count_gpus(strchr(gres, '=') + 1)};
  this_job.groups = reallocate(this_job.groups, (this_job.group_count + 1) * sizeof group);
  this_job.groups[this_job.group_count++] = group;
  strlist names = {0};
  bool ok = expand_nodelist(group.nodes, &names);
  for (size_t i = 0; ok && i < names.count; i++) {
    host_spec *found = host_list_find(list, names.items[i]);
    if (found) found->allocated_gpus = group.gpus;
  }
  strlist_clear(&names);
}

/* Parses "TresPerNode=gres/gpu:2,gres/nic:1". Older releases write "gres:" or no prefix. */
static void read_request(char *line) {
  if (starts_with(line, "TresPerJob=") || starts_with(line, "TresPerTask="))
    this_job.asks_gpus_in_all |= strstr(line, "gpu") != NULL;
  if (!starts_with(line, "TresPerNode=")) return;
  for (char *rest = strchr(line, '=') + 1; rest;) {
    const char *item = strsep(&rest, ",");
    if (starts_with(item, "gres/") || starts_with(item, "gres:")) item += strlen("gres/");
    if (starts_with(item, "gpu") && !isalnum((unsigned char)item[3]) && item[3] != '_')
      this_job.asks_gpus_per_node = true;
    else
      strlist_add(&this_job.other_gres, "%s", item);
  }
}

bool slurm_find_gpus(host_list *list) {
  char *job_id = getenv("SLURM_JOB_ID");
  if (!job_id) return true;
  char *answer =
      process_capture((char *[]){"scontrol", "--details", "show", "job", job_id, NULL}, -1);

  /* For an array or a heterogeneous job, scontrol may describe the job's siblings too. */
  char *heading = format_string("JobId=%s ", job_id);
  char last_line[256] = "";
  bool is_this_job = false;
  for (char *rest = answer; rest;) {
    char *line = strsep(&rest, "\n");
    if (*line) snprintf(last_line, sizeof last_line, "%s", line);
    if (starts_with(line, "JobId=")) is_this_job = starts_with(line, heading);
    if (!is_this_job) continue;
    char *fields = line + strspn(line, " ");
    read_request(fields);
    read_node_group(fields, list);
  }
  free(heading);
  free(answer);
  return this_job.group_count > 0 ||
         fail("scontrol did not list the nodes of Slurm job %.40s; it says: %s", job_id, last_line);
}

static void add_list_option(strlist *command, const char *option, const strlist *items) {
  char *list = strlist_join(items, ",");
  if (*list) strlist_add(command, "%s=%s", option, list);
  free(list);
}

/* A step that names no GPUs inherits the job's request, which does not fit one task on one node.
 * A step that names some inherits no other GRES either, so those are named again. */
static void add_gpu_options(strlist *command, int gpus) {
  /* --gpus and --gpus-per-node mean the same on one node. With --exclusive a job holds more GPUs
   * than it asked for, and up to Slurm 22.05 a step may not exceed the job's number for the same
   * option. So the step uses the option that the job left out. */
  bool is_total_limited = this_job.asks_gpus_in_all && !this_job.asks_gpus_per_node;
  strlist_add(command, "--%s=%d", is_total_limited ? "gpus-per-node" : "gpus", gpus);
  add_list_option(command, "--gres", &this_job.other_gres);
  /* Slurm 22.05 refuses a step if any node with too few GPUs is left in, despite --nodelist. */
  strlist nodes_with_fewer_gpus = {0};
  for (size_t i = 0; i < this_job.group_count; i++)
    if (this_job.groups[i].gpus < gpus)
      strlist_add(&nodes_with_fewer_gpus, "%s", this_job.groups[i].nodes);
  add_list_option(command, "--exclude", &nodes_with_fewer_gpus);
  strlist_clear(&nodes_with_fewer_gpus);
}

void slurm_add_remote_shell(strlist *command, const host_spec *target) {
  /* These variables would limit the step to one task's share, or conflict with its GPU options. */
  static const char *const limits[] = {"SLURM_CPUS_PER_TASK",
                                       "SRUN_CPUS_PER_TASK",
                                       "SLURM_GPUS_PER_TASK",
                                       "SLURM_TRES_PER_TASK",
                                       "SLURM_NTASKS_PER_GPU",
                                       "SLURM_NTASKS_PER_NODE",
                                       "SLURM_NTASKS_PER_TRES",
                                       "SLURM_GPUS",
                                       "SLURM_TRES_BIND",
                                       "SLURM_GPU_BIND",
                                       "SLURM_GPUS_PER_NODE",
                                       "SLURM_GPUS_PER_SOCKET",
                                       "SLURM_GRES",
                                       "SLURM_CPUS_PER_GPU",
                                       "SLURM_MEM_PER_GPU"};
  strlist_add(command, "env");
  for (size_t i = 0; i < sizeof limits / sizeof limits[0]; i++)
    if (getenv(limits[i])) STRLIST_ADD(command, "-u", limits[i]);
  STRLIST_ADD(command, "srun", "--nodes=1", "--ntasks=1", "--overlap", "--whole", "--cpu-bind=none",
              "--mpi=none", "--export=ALL", "--quiet");
  strlist_add(command, "--nodelist=%s", target->name);
  if (target->allocated_gpus > 0) add_gpu_options(command, target->allocated_gpus);
}
