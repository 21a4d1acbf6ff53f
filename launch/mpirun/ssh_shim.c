#include "launch/mpirun/ssh_shim.h"

#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/common/strings.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* mpirun splits its remote shell's path at spaces and colons, and MPICH's allows no argument. So
 * mpirun is given /proc/PID/exe, and the shim recognizes itself by the name "exe". */
bool is_started_as_ssh_shim(void) {
  return getenv(SUPERVISOR_SOCKET_ENV) && strcmp(program_invocation_short_name, "exe") == 0;
}

int ssh_shim_main(char **argv) {
  signal(SIGTERM, SIG_IGN); /* as for mpirun itself; see child_kind */
  strlist request = {0};
  strlist_extend(&request, (const char *const *)argv + 1);
  char *text = strlist_join(&request, " ");
  int connection = local_socket_connect(SUPERVISOR_SOCKET_ENV);
  channel supervisor = {.read_fd = connection, .write_fd = connection};
  channel_send(&supervisor, MSG_START_MPI_DAEMON, 0, text);
  bool is_sent = channel_write(&supervisor);
  while (is_sent && channel_read(&supervisor)) continue;
  channel_close(&supervisor);
  free(text);
  strlist_clear(&request);
  return is_sent ? EXIT_SUCCESS : EXIT_FAILURE;
}
