/* What mpirun takes for ssh. Like ssh, it lasts as long as the command does. */
#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/common/strings.h"
#include "launch/modes.h"

#include <stdlib.h>

int ssh_shim_main(char **argv) {
  strlist request = {0};
  for (argv++; *argv && **argv == '-';) argv++;
  strlist_extend(&request, (const char *const *)argv);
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
