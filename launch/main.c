/* halayrun: starts a job through mpirun, watches it, and restarts it. roles.h has the picture. */
#include "cli/outcome.h"
#include "launch/job.h"
#include "launch/previews.h"
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/slurm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static bool find_hosts(launcher *self) {
  const options *given = &self->given;
  hosts *list = &self->hosts;
  if ((given->host_list && !hosts_parse_list(list, given->host_list)) ||
      (given->hostfile && !hosts_read_file(list, given->hostfile)) ||
      (is_in_slurm() && !slurm_find_hosts(list, given->ranks == 0)) ||
      (list->count == 0 && !hosts_add(list, "localhost", SLOTS_UNSTATED)))
    return false;
  if (given->ranks == 0) return true;
  hosts_share_out(list, (int)given->ranks);
  int slots = 0;
  for (size_t i = 0; i < list->count; i++) slots += list->items[i].slots;
  return given->min_ranks || slots >= given->ranks ||
         refuse("-np is %d, but the hosts have %d slot(s)", (int)given->ranks, slots);
}

/* A job that needs no srun may run in a container that has none of Slurm's commands. */
static bool find_allocated_gpus(launcher *self) {
  for (size_t i = 0; i < self->hosts.count; i++)
    if (is_reached_by_srun(&self->given, &self->hosts.items[i]))
      return slurm_find_gpus(&self->hosts);
  return true;
}

static bool prepare(launcher *self, char **argv) {
  options *given = &self->given;
  if (!options_parse(argv, given)) return false;
  /* Ranks always write to a terminal, but their progress bars are not for a log. */
  if (!isatty(STDOUT_FILENO) || given->output_folder) setenv("TERM", "dumb", 1);
  for (size_t i = 0; i < given->variables.count; i++) putenv(given->variables.items[i]);
  if (given->ssh_identity && access(given->ssh_identity, R_OK) != 0)
    return refuse("-i: cannot read %s: %s", given->ssh_identity, strerror(errno));
  if (given->is_doctor) {
    WORDS_ADD(&given->program, own_path(), AS_DOCTOR);
    setenv("HALAY_TIMEOUT_SECONDS", "60", 0);
    given->is_untagged = true;
  }
  self->output.given = given;
  return mpirun_check_values(given) && find_hosts(self) && find_allocated_gpus(self) &&
         mpirun_find(given->mpirun, &self->mpi);
}

/* Each host takes four, and each rank two with --output-filename. */
static void allow_many_files(void) {
  const rlim_t enough = 1 << 16;
  struct rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= enough) return;
  files.rlim_cur = files.rlim_max < enough ? files.rlim_max : enough;
  setrlimit(RLIMIT_NOFILE, &files);
}

static int run_with_restarts(launcher *self) {
  allow_many_files();
  self->signals = process_supervise();
  for (int restarts = 0;;) {
    char count[16];
    snprintf(count, sizeof count, "%d", restarts);
    setenv("HALAYRUN_RESTART_COUNT", count, 1);
    bool has_run = false;
    int exit_code = job_run(self, &has_run);
    if (exit_code == 0 && self->output.lost_to) {
      fprintf(stderr, "halayrun: the job's output was lost: %s\n", strerror(self->output.lost_to));
      return EXIT_FAILURE;
    }
    if (exit_code == 0 || !has_run || self->is_asked_to_end || restarts == self->given.max_restarts)
      return exit_code;
    output_say(&self->output, "restart %d of %d", ++restarts, (int)self->given.max_restarts);
  }
}

/* Otherwise a pipe would take the number of a closed one. */
static void open_standard_files(void) {
  for (int file = STDIN_FILENO; file <= STDERR_FILENO; file++)
    if (fcntl(file, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) fail_to("open /dev/null");
}

int main(int argc, char **argv) {
  open_standard_files();
  if (is_started_as_agent()) return agent_main(argv);
  if (argc == 2 && strcmp(argv[1], AS_KEEPER) == 0) return keeper_main();
  if (argc == 2 && strcmp(argv[1], AS_WARDEN) == 0) return warden_main();
  if (argc == 2 && strcmp(argv[1], AS_DOCTOR) == 0) return doctor_main();
  if (argc > 3 && strcmp(argv[1], AS_GUARD) == 0) return guard_main(argv[2], argv + 3);
  static launcher self;
  if (!prepare(&self, argv)) give_up();
  if (!self.given.checks_build && !self.given.is_dry_run) return run_with_restarts(&self);
  if (!(self.given.checks_build ? print_build(&self) : print_dry_run(&self))) give_up();
  return EXIT_SUCCESS;
}
