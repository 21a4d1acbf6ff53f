/* What the library and halayrun both know, so that a rank can report to its host daemon.
 * launch/common/channel.h has the format of a message. */
#pragma once

#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#define RANK_ENV "HALAY_RANK"
/* This variable has the name of the host daemon's socket. */
#define HOST_DAEMON_SOCKET_ENV "HALAYRUN_HOST_DAEMON_SOCKET"
#define MESSAGE_PREFIX "halayrun~"

/* MPI cannot say which rank keeps MPI_Init waiting, but halayrun can tell from these messages. */
enum {
  RANK_STARTS_MPI = 'I', /* text: the rank's "WARNING_SECONDS TIMEOUT_SECONDS" */
  RANK_HAS_STARTED_MPI = 'J'
};

/* The name is an abstract one, so the socket leaves no file. */
static inline struct sockaddr_un local_socket_address(const char *name) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
  return address;
}
