#include "launch/member.h"

#include "cli/outcome.h"
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/slurm.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Everything is forwarded, as by horovodrun, but for what describes a host or a login. */
static const char kept_back[] =
    "@(_|HOME|HOST|HOSTNAME|USER|LOGNAME|SHELL|SHLVL|OLDPWD|MAIL|TMPDIR|DISPLAY|XAUTHORITY|KRB5*|"
    "SSH_*|XDG_*|DBUS_*|BASH_FUNC_*|SLURM*|HWLOC_XMLFILE|NVIDIA_VISIBLE_DEVICES)=*";
/* Slurm sets these for each host. */
static const char kept_back_in_slurm[] = "@(*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL)=*";

static void add_ssh(const options *given, const host *target, words *command) {
  words_add_all(command, (const char *const *)given->remote_shell.items);
  if (command->count == 0) WORDS_ADD(command, "ssh", "-x", "-T", "-o", "BatchMode=yes");
  if (given->ssh_port) {
    words_add(command, "-p");
    words_add(command, "%" PRId64, given->ssh_port);
  }
  if (given->ssh_identity) WORDS_ADD(command, "-i", given->ssh_identity);
  words_add(command, "%s%s%s", target->user, *target->user ? "@" : "", target->name);

  words remote = {0};
  const char *libraries = getenv("LD_LIBRARY_PATH");
  WORDS_ADD(&remote, "exec", "env");
  if (libraries) words_add(&remote, "LD_LIBRARY_PATH=%s", libraries);
  /* nice runs its argument, which env would take for a variable if it had a '='. */
  if (strchr(own_path(), '=')) WORDS_ADD(&remote, "nice", "-n", "0");
  WORDS_ADD(&remote, own_path(), AS_KEEPER);
  char *quoted = words_quote(&remote);
  words_add(command, "%s", quoted);
  free(quoted);
  words_clear(&remote);
}

bool is_reached_by_srun(const options *given, const host *target) {
  bool wants_ssh = given->remote_shell.count > 0 || given->ssh_port || given->ssh_identity;
  return target->is_allocated && !wants_ssh && !host_is_local(target);
}

void keeper_command(const options *given, const host *target, words *command) {
  if (is_reached_by_srun(given, target)) {
    slurm_add_remote_shell(command, target);
  } else if (!host_is_local(target)) {
    add_ssh(given, target, command);
    return;
  }
  WORDS_ADD(command, own_path(), AS_KEEPER);
}

static void send_environment(member *self, const options *given) {
  for (char **entry = environ; *entry; entry++)
    if (fnmatch(kept_back, *entry, FNM_EXTMATCH) != 0 &&
        (!self->host->is_allocated || fnmatch(kept_back_in_slurm, *entry, FNM_EXTMATCH) != 0))
      channel_send(&self->keeper, VARIABLE, 0, *entry);
  for (size_t i = 0; i < given->variables.count; i++)
    channel_send(&self->keeper, VARIABLE, 0, given->variables.items[i]);
}

static void start_shell(member *self, const options *given) {
  int theirs[3];
  pipe_to_child(&self->keeper.to, &theirs[0]);
  pipe_from_child(&self->keeper.from, &theirs[1]);
  pipe_from_child(&self->shell_errors.from, &theirs[2]);
  self->shell_errors.to = self->agent.from = self->agent.to = -1;
  words command = {0};
  keeper_command(given, self->host, &command);
  /* This host's keeper has to outlive a killed launcher, to clear up after it. */
  (host_is_local(self->host) ? process_start_survivor : process_start)(command.items, theirs[0],
                                                                       theirs[1], theirs[2]);
  words_clear(&command);
  for (int i = 0; i < 3; i++) close(theirs[i]);
}

void member_call(member *self, const options *given, const char *job_name) {
  start_shell(self, given);
  channel *keeper = &self->keeper;
  channel_send(keeper, PATIENCE, (int)given->silence_seconds, "");
  send_environment(self, given);
  for (size_t i = 0; i < given->program.count; i++)
    channel_send(keeper, ARGUMENT, 0, given->program.items[i]);
  char *folder = get_current_dir_name();
  if (!folder) fail_to("find the working directory");
  channel_send(keeper, FOLDER, 0, folder);
  free(folder);
  if (given->interfaces) channel_send(keeper, INTERFACE, 0, given->interfaces);
  channel_send(keeper, SURVEY, !given->is_unbound, job_name);
}

static const char *next_word(char **text) { return *text ? strsep(text, " ") : ""; }

/* Otherwise ranks would share a GPU, leave some idle, or train on the CPU without a word. */
static bool check_gpus(const member *self, const options *given) {
  int expected = self->host->allocated_gpus;
  return expected == 0 || self->size.gpus == expected || options_choose_gpus(given) ||
         refuse("CUDA sees %d GPU(s) there, but the job holds %d; check nvidia-smi there, and "
                "start halayrun from sbatch or salloc, not under srun, with CUDA_VISIBLE_DEVICES "
                "as Slurm set it; to use fewer GPUs or none, give -x CUDA_VISIBLE_DEVICES=[LIST]",
                self->size.gpus, expected);
}

bool member_welcome(member *self, const options *given, char *facts) {
  const char *version = next_word(&facts);
  if (strcmp(version, HALAY_VERSION) != 0)
    return refuse("its halayrun is version %.40s, but this one is " HALAY_VERSION, version);
  self->size.gpus = (int)strtol(next_word(&facts), NULL, 10);
  self->size.numa_nodes = (int)strtol(next_word(&facts), NULL, 10);
  self->size.cpus = (int)strtol(next_word(&facts), NULL, 10);
  snprintf(self->socket_name, sizeof self->socket_name, "%s", next_word(&facts));
  snprintf(self->identity, sizeof self->identity, "%s", next_word(&facts));
  if (!check_gpus(self, given)) return false;
  char own[IDENTITY_BYTES];
  machine_identity(own);
  self->is_here = strcmp(own, self->identity) == 0;
  self->state = PRESENT;
  self->last_words[0] = '\0';
  return true;
}

void member_hang_up(member *self) {
  self->state = GONE;
  channel_close(&self->agent);
  channel_close(&self->keeper);
  channel_close(&self->shell_errors);
}
