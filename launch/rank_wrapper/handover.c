#include "launch/rank_wrapper/handover.h"

#include "launch/common/local_socket.h"
#include "launch/common/queue.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static bool send_fds(int connection, const int *fds, size_t count) {
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(4 * sizeof(int))] = {0};
  struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = CMSG_SPACE(count * sizeof(int))};
  struct cmsghdr *header = CMSG_FIRSTHDR(&message);
  *header = (struct cmsghdr){
      .cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(header), fds, count * sizeof(int));
  return sendmsg(connection, &message, 0) == 1;
}

bool hand_over_to_spare(const char *socket_name, int output, int errors) {
  int connection = local_socket_try_connect(socket_name);
  if (connection < 0) return false;
  const char *pmi_fd = getenv("PMI_FD");
  int fds[] = {STDIN_FILENO, output, errors, pmi_fd ? (int)strtol(pmi_fd, NULL, 10) : -1};
  queue variables = {0};
  for (char **entry = environ; *entry; entry++) queue_push(&variables, *entry, strlen(*entry) + 1);
  bool is_sent = send_fds(connection, fds, pmi_fd ? 4 : 3) && queue_write(&variables, connection);
  queue_free(&variables);
  close(connection);
  return is_sent;
}
