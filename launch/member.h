/* The launcher's end of its connection to one host's keeper. */
#ifndef HALAY_LAUNCH_MEMBER_H
#define HALAY_LAUNCH_MEMBER_H

#include "launch/channel.h"
#include "launch/hosts.h"
#include "launch/local_socket.h"
#include "launch/machine.h"
#include "launch/options.h"

typedef enum member_state { CALLED, PRESENT, GONE } member_state;

typedef struct member {
  const host *host;
  member_state state;
  channel keeper, shell_errors, agent;
  double silent_seconds;
  char last_words[512]; /* the shell's, which become the reason once the host is GONE */

  machine_size size;
  char socket_name[NAME_BYTES], identity[IDENTITY_BYTES];
  bool is_here; /* on the launcher's own machine */

  int ranks, started_ranks;
} member;

bool is_reached_by_srun(const options *given, const host *target);
/* The command that starts a host's keeper. */
void keeper_command(const options *given, const host *target, words *command);

/* Starts the keeper, and queues all that it must know. */
void member_call(member *self, const options *given, const char *job_name);
/* Takes the text of a READY message. */
bool member_welcome(member *self, const options *given, char *facts);
void member_hang_up(member *self);

/* Gives each member that is not GONE its ranks. Returns their sum, or 0 with the reason in
 * halay_last_error(). */
int place_ranks(member *members, size_t count, const options *given);
/* What mpirun calls the host. */
const char *member_mpi_name(const member *self);

struct mpi_layout;
void describe_layout(const member *members, size_t count, struct mpi_layout *layout);

#endif
