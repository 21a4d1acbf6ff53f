/* What mpirun takes for ssh. Like ssh, it lasts as long as the command does. */
#include "launch/channel.h"
#include "launch/local_socket.h"
#include "launch/roles.h"
#include "launch/words.h"

#include <stdlib.h>

int agent_main(char **argv) {
  words request = {0};
  for (argv++; *argv && **argv == '-';) argv++;
  words_add_all(&request, (const char *const *)argv);
  char *text = words_join(&request, " ");
  int connection = local_socket_connect(LAUNCHER_VARIABLE);
  channel launcher = {.from = connection, .to = connection};
  channel_send(&launcher, DAEMON, 0, text);
  bool is_sent = channel_write(&launcher);
  while (is_sent && channel_read(&launcher)) continue;
  channel_close(&launcher);
  free(text);
  words_clear(&request);
  return is_sent ? EXIT_SUCCESS : EXIT_FAILURE;
}
