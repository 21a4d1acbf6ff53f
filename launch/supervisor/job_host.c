#include "launch/supervisor/job_host.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/host_daemon/host_daemon.h"
#include "launch/hosts/slurm.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Like horovodrun, halayrun forwards all variables except those that describe a host or a login. */
static const char host_specific_env[] =
    "@(_|HOME|HOST|HOSTNAME|USER|LOGNAME|SHELL|SHLVL|OLDPWD|MAIL|TMPDIR|DISPLAY|XAUTHORITY|KRB5*|"
    "SSH_*|XDG_*|DBUS_*|BASH_FUNC_*|SLURM*|HWLOC_XMLFILE|NVIDIA_VISIBLE_DEVICES)=*";
/* Slurm sets these variables for each host, so they are not forwarded within an allocation. */
static const char slurm_host_specific_env[] = "@(*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL)=*";

static void add_ssh(const options *opts, const host_spec *target, strlist *command) {
  bool is_chosen = opts->remote_shell.count > 0;
  strlist_extend(command,
                 (const char *const *)(is_chosen ? opts->remote_shell : opts->site_shell).items);
  if (command->count == 0) STRLIST_ADD(command, "ssh");
  if (!is_chosen && strcmp(command->items[0], "ssh") == 0)
    STRLIST_ADD(command, "-x", "-T", "-o", "BatchMode=yes");
  if (opts->ssh_port) {
    strlist_add(command, "-p");
    strlist_add(command, "%" PRId64, opts->ssh_port);
  }
  if (opts->ssh_identity) STRLIST_ADD(command, "-i", opts->ssh_identity);
  if (!is_chosen) strlist_extend(command, (const char *const *)opts->site_shell_arguments.items);
  strlist_add(command, "%s%s%s", target->user, *target->user ? "@" : "", target->name);

  strlist remote = {0};
  const char *libraries = getenv("LD_LIBRARY_PATH");
  STRLIST_ADD(&remote, "exec", "env");
  if (libraries) strlist_add(&remote, "LD_LIBRARY_PATH=%s", libraries);
  /* env would take a path with a '=' for a variable, so nice runs such a path instead. */
  if (strchr(own_path(), '=')) STRLIST_ADD(&remote, "nice", "-n", "0");
  STRLIST_ADD(&remote, own_path(), AS_HOST_DAEMON);
  char *quoted = strlist_shell_quote(&remote);
  strlist_add(command, "%s", quoted);
  free(quoted);
  strlist_clear(&remote);
}

bool is_reached_by_srun(const options *opts, const host_spec *target) {
  bool wants_ssh = opts->remote_shell.count > 0 || opts->ssh_port || opts->ssh_identity;
  return target->is_allocated && !wants_ssh && !host_is_local(target);
}

void host_daemon_command(const options *opts, const host_spec *target, strlist *command) {
  if (is_reached_by_srun(opts, target)) {
    slurm_add_remote_shell(command, target);
  } else if (!host_is_local(target)) {
    add_ssh(opts, target, command);
    return;
  }
  STRLIST_ADD(command, own_path(), AS_HOST_DAEMON);
}

static void send_environment(job_host *self, const options *opts) {
  for (char **entry = environ; *entry; entry++)
    if (fnmatch(host_specific_env, *entry, FNM_EXTMATCH) != 0 &&
        (!self->spec.is_allocated || fnmatch(slurm_host_specific_env, *entry, FNM_EXTMATCH) != 0))
      channel_send(&self->daemon, MSG_ENV_VAR, 0, *entry);
  for (size_t i = 0; i < opts->variables.count; i++)
    channel_send(&self->daemon, MSG_ENV_VAR, 0, opts->variables.items[i]);
}

static void start_shell(job_host *self, const strlist *command) {
  int child_ends[3];
  pipe_to_child(&self->daemon.write_fd, &child_ends[0]);
  pipe_from_child(&self->daemon.read_fd, &child_ends[1]);
  pipe_from_child(&self->shell_stderr.read_fd, &child_ends[2]);
  /* The local host daemon has to outlive a killed supervisor, in order to clean up. */
  self->shell = process_start(command->items, child_ends[0], child_ends[1], child_ends[2],
                              host_is_local(&self->spec) ? CHILD_DETACHED : CHILD_HELPER);
  for (int i = 0; i < 3; i++) close(child_ends[i]);
}

void job_host_init(job_host *self) {
  self->state = HOST_CLOSED;
  self->daemon = self->shell_stderr = self->ssh_shim = (channel){.read_fd = -1, .write_fd = -1};
}

void job_host_connect(job_host *self, const strlist *command, const options *opts) {
  self->state = HOST_CONNECTING;
  self->silent_seconds = 0;
  self->last_shell_error[0] = '\0';
  start_shell(self, command);
  channel *daemon = &self->daemon;
  channel_send(daemon, MSG_HOST_TIMEOUT, (int)opts->host_timeout_seconds, "");
  send_environment(self, opts);
  for (size_t i = 0; i < opts->program.count; i++)
    channel_send(daemon, MSG_ARGUMENT, 0, opts->program.items[i]);
  char *folder = get_current_dir_name();
  if (!folder) die_errno("find the working directory");
  channel_send(daemon, MSG_WORKING_DIR, 0, folder);
  free(folder);
  if (opts->interfaces) channel_send(daemon, MSG_INTERFACES, 0, opts->interfaces);
}

static const char *next_field(char **text) { return *text ? strsep(text, " ") : ""; }

/* With a wrong count, ranks would silently share a GPU, leave GPUs idle, or train on the CPU. */
static bool check_gpus(const job_host *self, const options *opts) {
  int expected = self->spec.allocated_gpus;
  return expected == 0 || self->resources.gpus == expected || options_set_visible_devices(opts) ||
         fail("CUDA sees %d GPU(s) there, but the job holds %d; check nvidia-smi there, and "
              "start halayrun from sbatch or salloc, not under srun, with CUDA_VISIBLE_DEVICES "
              "as Slurm set it; to use fewer GPUs or none, give -x CUDA_VISIBLE_DEVICES=[LIST]",
              self->resources.gpus, expected);
}

bool job_host_mark_ready(job_host *self, const options *opts, char *report) {
  const char *version = next_field(&report);
  if (strcmp(version, HALAY_VERSION) != 0)
    return fail("its halayrun is version %.40s, but this one is " HALAY_VERSION, version);
  self->resources.gpus = (int)strtol(next_field(&report), NULL, 10);
  self->resources.numa_nodes = (int)strtol(next_field(&report), NULL, 10);
  self->resources.cpus = (int)strtol(next_field(&report), NULL, 10);
  snprintf(self->socket_name, sizeof self->socket_name, "%s", next_field(&report));
  snprintf(self->endpoint, sizeof self->endpoint, "%s", next_field(&report));
  snprintf(self->identity, sizeof self->identity, "%s", next_field(&report));
  if (!check_gpus(self, opts)) return false;
  char own[IDENTITY_BYTES];
  host_identity(own);
  self->is_local = strcmp(own, self->identity) == 0;
  self->state = HOST_READY;
  self->last_shell_error[0] = '\0';
  return true;
}

void job_host_close(job_host *self) {
  self->state = HOST_CLOSED;
  channel_close(&self->ssh_shim);
  channel_close(&self->daemon);
  channel_close(&self->shell_stderr);
  self->is_leaving = self->is_ending_attempt = false;
  memset(self->parts, PART_ABSENT, sizeof self->parts);
}

void job_host_cool_down(job_host *self, const options *opts, double now) {
  double seconds =
      fmin(ldexp(opts->min_cooldown_seconds, self->failures++), opts->max_cooldown_seconds);
  self->usable_at = opts->is_elastic ? fmax(self->usable_at, now + seconds) : INFINITY;
}

/* mpirun recognizes gethostname's result as its own host without asking a name server. */
const char *job_host_mpi_name(const job_host *self) {
  static char own[HOST_NAME_BYTES];
  return self->is_local && gethostname(own, sizeof own - 1) == 0 ? own : self->spec.name;
}
