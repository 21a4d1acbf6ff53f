#include "core/halayrun_protocol.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct sockaddr_un local_socket_address(const char *name) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
  return address;
}

int daemon_send(char kind, int number, const char *text) {
  const char *name = getenv(HOST_DAEMON_SOCKET_ENV);
  int connection = name ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
  if (connection < 0) return -1;
  char line[1024];
  snprintf(line, sizeof line, MESSAGE_PREFIX "%c%d %.990s\n", kind, number, text);
  struct sockaddr_un address = local_socket_address(name);
  if (connect(connection, (struct sockaddr *)&address, sizeof address) == 0 &&
      send(connection, line, strlen(line), MSG_NOSIGNAL) > 0)
    return connection;
  close(connection);
  return -1;
}

bool daemon_tell(char kind, int number, const char *text) {
  int connection = daemon_send(kind, number, text);
  if (connection >= 0) close(connection);
  return connection >= 0;
}

/* The daemon writes each of these short messages in one piece. */
daemon_answer daemon_await(int connection, char kind, int timeout_ms) {
  if (connection < 0) return DAEMON_HAS_CLOSED;
  char wanted[sizeof MESSAGE_PREFIX + 1];
  snprintf(wanted, sizeof wanted, MESSAGE_PREFIX "%c", kind);
  while (poll(&(struct pollfd){connection, POLLIN, 0}, 1, timeout_ms) > 0) {
    char lines[4096] = "";
    if (recv(connection, lines, sizeof lines - 1, 0) <= 0) return DAEMON_HAS_CLOSED;
    if (strstr(lines, wanted)) return DAEMON_ANSWERED;
  }
  return DAEMON_IS_SILENT;
}
