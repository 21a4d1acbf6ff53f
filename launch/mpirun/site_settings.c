#include "launch/mpirun/site_settings.h"

#include "cli/print.h"
#include "launch/common/process.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum { INFO_TIMEOUT_MS = 20000 };

/* Each of these returns a parameter's value, which the caller frees, or NULL. */

static char *take_from_arguments(strlist *arguments, const char *name) {
  for (size_t i = 0; i + 2 < arguments->count; i++) {
    char **words = arguments->items + i;
    if (fnmatch("-*mca", words[0], 0) != 0 || strcmp(words[1], name) != 0) continue;
    char *value = words[2];
    free(words[0]);
    free(words[1]);
    arguments->count -= 3;
    memmove(words, words + 3, (arguments->count - i + 1) * sizeof *words);
    return value;
  }
  return NULL;
}

/* Also removes the parameter from --mpi-args, where it would replace halayrun's own. */
static char *find_given(options *opts, const char *name) {
  static const char *const prefixes[] = {"OMPI_MCA_", "PRTE_MCA_"};
  char *value = take_from_arguments(&opts->mpi_arguments, name);
  for (size_t i = 0; !value && i < sizeof prefixes / sizeof prefixes[0]; i++) {
    char variable[64];
    snprintf(variable, sizeof variable, "%s%s", prefixes[i], name);
    if (getenv(variable)) value = format_string("%s", getenv(variable));
  }
  return value;
}

/* `listing` has lines such as mca:plm:rsh:param:NAME:value:TEXT, with quotes around some texts. */
static char *find_in_files(const char *listing, const char *name) {
  char line[128];
  snprintf(line, sizeof line, ":%s:source:file", name);
  if (!strstr(listing, line)) return NULL;
  snprintf(line, sizeof line, ":%s:value:", name);
  const char *value = strstr(listing, line);
  if (!value) return NULL;
  value += strlen(line);
  value += *value == '"';
  return format_string("%.*s", (int)strcspn(value, "\"\n"), value);
}

static char *list_parameters(const mpirun *mpi, char *framework, char *component) {
  const char *slash = strrchr(mpi->path, '/');
  char *info = format_string("%.*sompi_info", slash ? (int)(slash + 1 - mpi->path) : 0, mpi->path);
  char *listing = process_capture(
      (char *[]){info, "--param", framework, component, "--level", "9", "--parsable", NULL},
      INFO_TIMEOUT_MS);
  free(info);
  return listing;
}

/* Open MPI 5 has renamed the parameter, and accepts both names. */
static char *find_shell_setting(options *opts, const char *listing, const char *name,
                                const char *newer_name) {
  char *value = find_given(opts, name);
  if (!value) value = find_given(opts, newer_name);
  if (!value) value = find_in_files(listing, name);
  return value ? value : format_string("%s", "");
}

static bool adopt_remote_shell(const mpirun *mpi, options *opts) {
  char *listing = list_parameters(mpi, "plm", "rsh");
  char *agent = find_shell_setting(opts, listing, "plm_rsh_agent", "plm_ssh_agent");
  char *arguments = find_shell_setting(opts, listing, "plm_rsh_args", "plm_ssh_args");
  agent[strcspn(agent, ":")] = '\0'; /* the first of a list such as "ssh : rsh" */
  bool ok = strlist_split(&opts->site_shell, agent, "plm_rsh_agent") &&
            strlist_split(&opts->site_shell_arguments, arguments, "plm_rsh_args");
  free(listing);
  free(agent);
  free(arguments);
  return ok;
}

/* Unsets an exclusion. Returns false if a file sets it too, since nothing can unset that. */
static bool drop_exclusion(const mpirun *mpi, options *opts, char *framework, const char *name) {
  char variable[64];
  snprintf(variable, sizeof variable, "OMPI_MCA_%s", name);
  unsetenv(variable);
  free(take_from_arguments(&opts->mpi_arguments, name));
  char *listing = list_parameters(mpi, framework, "tcp");
  char *value = find_in_files(listing, name);
  bool is_kept = value != NULL;
  if (is_kept)
    print_line(stderr,
               "halayrun: Open MPI's files set %s to '%s', so MPI follows that, and not "
               "--network-interface",
               name, value);
  free(value);
  free(listing);
  return !is_kept;
}

bool adopt_site_settings(const mpirun *mpi, options *opts, bool has_remote_hosts) {
  if (mpi->flavor == HYDRA) return true;
  if (opts->interfaces) {
    unsetenv("PRTE_MCA_prte_if_exclude");
    opts->site_excludes_for_ranks = !drop_exclusion(mpi, opts, "btl", "btl_tcp_if_exclude");
    opts->site_excludes_for_daemons = !drop_exclusion(mpi, opts, "oob", "oob_tcp_if_exclude");
  }
  return !has_remote_hosts || adopt_remote_shell(mpi, opts);
}
