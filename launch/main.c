/* halayrun: starts a job through mpirun, watches it, and restarts it. roles.h has the picture. */
#include "cli/outcome.h"
#include "launch/common/process.h"
#include "launch/hosts/slurm.h"
#include "launch/modes.h"
#include "launch/supervisor/attempt.h"
#include "launch/supervisor/dry_run.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static bool find_hosts(job *self) {
  const options *opts = &self->opts;
  host_list *list = &self->hosts;
  if ((opts->host_text && !hostfile_parse_list(list, opts->host_text)) ||
      (opts->hostfile && !hostfile_read(list, opts->hostfile)) ||
      (is_in_slurm() && !slurm_find_hosts(list, opts->ranks == 0)) ||
      (list->count == 0 && !host_list_add(list, "localhost", SLOTS_AUTO)))
    return false;
  if (opts->ranks == 0) return true;
  host_list_divide_ranks(list, (int)opts->ranks);
  int slots = 0;
  for (size_t i = 0; i < list->count; i++) slots += list->items[i].slots;
  return opts->min_ranks || slots >= opts->ranks ||
         refuse("-np is %d, but the hosts have %d slot(s)", (int)opts->ranks, slots);
}

/* A job that needs no srun may run in a container that has none of Slurm's commands. */
static bool find_allocated_gpus(job *self) {
  for (size_t i = 0; i < self->hosts.count; i++)
    if (is_reached_by_srun(&self->opts, &self->hosts.items[i]))
      return slurm_find_gpus(&self->hosts);
  return true;
}

static bool prepare(job *self, char **argv) {
  options *opts = &self->opts;
  if (!options_parse(argv, opts)) return false;
  /* Ranks always write to a terminal, but their progress bars are not for a log. */
  if (!isatty(STDOUT_FILENO) || opts->output_folder) setenv("TERM", "dumb", 1);
  for (size_t i = 0; i < opts->variables.count; i++) putenv(opts->variables.items[i]);
  if (opts->ssh_identity && access(opts->ssh_identity, R_OK) != 0)
    return refuse("-i: cannot read %s: %s", opts->ssh_identity, strerror(errno));
  if (opts->is_doctor) {
    STRLIST_ADD(&opts->program, own_path(), AS_DOCTOR);
    setenv("HALAY_TIMEOUT_SECONDS", "60", 0);
    opts->is_untagged = true;
  }
  self->output.opts = opts;
  return mpirun_check_shell_safety(opts) && find_hosts(self) && find_allocated_gpus(self) &&
         mpirun_find(opts->mpirun, &self->mpi);
}

/* Each host takes four, and each rank two with --output-filename. */
static void raise_open_file_limit(void) {
  const rlim_t enough = 1 << 16;
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= enough) return;
  limit.rlim_cur = limit.rlim_max < enough ? limit.rlim_max : enough;
  setrlimit(RLIMIT_NOFILE, &limit);
}

static int run_with_restarts(job *self) {
  raise_open_file_limit();
  self->signal_fd = process_become_subreaper();
  for (int restarts = 0;;) {
    char count[16];
    snprintf(count, sizeof count, "%d", restarts);
    setenv("HALAYRUN_RESTART_COUNT", count, 1);
    bool has_run = false;
    int exit_code = attempt_run(self, &has_run);
    if (exit_code == 0 && self->output.write_errno) {
      fprintf(stderr, "halayrun: the job's output was lost: %s\n",
              strerror(self->output.write_errno));
      return EXIT_FAILURE;
    }
    if (exit_code == 0 || !has_run || self->is_stop_requested ||
        restarts == self->opts.max_restarts)
      return exit_code;
    output_message(&self->output, "restart %d of %d", ++restarts, (int)self->opts.max_restarts);
  }
}

/* Otherwise a pipe would take the number of a closed one. */
static void open_standard_fds(void) {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) die_errno("open /dev/null");
}

int main(int argc, char **argv) {
  open_standard_fds();
  if (is_started_as_ssh_shim()) return ssh_shim_main(argv);
  if (argc == 2 && strcmp(argv[1], AS_HOST_DAEMON) == 0) return host_daemon_main();
  if (argc == 2 && strcmp(argv[1], AS_RANK_WRAPPER) == 0) return rank_wrapper_main();
  if (argc == 2 && strcmp(argv[1], AS_DOCTOR) == 0) return doctor_main();
  if (argc > 3 && strcmp(argv[1], AS_MPIRUN_REAPER) == 0)
    return mpirun_reaper_main(argv[2], argv + 3);
  static job self;
  if (!prepare(&self, argv)) give_up();
  if (!self.opts.checks_build && !self.opts.is_dry_run) return run_with_restarts(&self);
  if (!(self.opts.checks_build ? print_check_build(&self) : print_dry_run(&self))) give_up();
  return EXIT_SUCCESS;
}
