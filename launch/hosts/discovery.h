/* Runs --host-discovery-script, a shell command that prints the hosts as a hostfile would. */
#pragma once

#include "launch/hosts/host_list.h"

#include <sys/types.h>

typedef struct discovery {
  pid_t script;       /* 0 unless it is running */
  int output, errors; /* files in memory, so that the script never waits for a reader */
} discovery;

void discovery_start(discovery *self, const char *command);
/* Takes the script's status from waitpid. The list may be empty. On failure, halay_last_error() has
 * the reason. */
bool discovery_finish(discovery *self, int status, host_list *hosts);
/* Starts the script, and waits for its list. */
bool discovery_run(const char *command, double timeout_seconds, host_list *hosts);
