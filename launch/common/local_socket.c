#include "launch/common/local_socket.h"

#include "cli/errors.h"
#include "core/halayrun_protocol.h"
#include "launch/common/process.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

void make_unique_name(char name[NAME_BYTES]) {
  uint64_t number = 0;
  if (getrandom(&number, sizeof number, 0) != sizeof number) die_errno("get a random number");
  snprintf(name, NAME_BYTES, "halayrun-%016" PRIx64, number);
}

static bool is_own_user(int connection) {
  struct ucred peer;
  socklen_t bytes = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 &&
         peer.uid == geteuid();
}

int local_socket_listen(char name[NAME_BYTES]) {
  make_unique_name(name);
  struct sockaddr_un address = local_socket_address(name);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) != 0 ||
      listen(listener, SOMAXCONN) != 0)
    die_errno("listen on a local socket");
  return listener;
}

int local_socket_accept(int listener) {
  int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (connection < 0 || is_own_user(connection)) return connection;
  close(connection);
  return -1;
}

int local_socket_try_connect(const char *name) {
  struct sockaddr_un address = local_socket_address(name);
  int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0 || (connect(connection, (struct sockaddr *)&address, sizeof address) == 0 &&
                         is_own_user(connection)))
    return connection;
  close(connection);
  return -1;
}

int local_socket_connect(const char *variable) {
  const char *name = getenv(variable);
  int connection = local_socket_try_connect(name ? name : "");
  if (connection >= 0) return connection;
  halay_fail(HALAY_ERROR_ORDER, "the job has ended, or this host is not one of its hosts");
  exit_with_error();
}
