#include "core/os/tcp.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

static bool is_among(const char *name, const char *names) {
  for (size_t length = 0; *names; names += length + (names[length] == ',')) {
    length = strcspn(names, ",");
    if (length == strlen(name) && strncmp(names, name, length) == 0) return true;
  }
  return false;
}

static void list_own_addresses(const char *interfaces, tcp_endpoint *result) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0) return;
  int count = 0;
  for (const struct ifaddrs *one = all; one && count < MAX_TCP_ADDRESSES; one = one->ifa_next)
    if (one->ifa_addr && one->ifa_addr->sa_family == AF_INET &&
        (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
        (!interfaces || is_among(one->ifa_name, interfaces)))
      result->addresses[count++] = ((const struct sockaddr_in *)one->ifa_addr)->sin_addr;
  /* Containers of one machine may be separate hosts that have nothing but its loopback. */
  if (count == 0) result->addresses[0].s_addr = htonl(INADDR_LOOPBACK);
  freeifaddrs(all);
}

int tcp_listen(const char *interfaces, tcp_endpoint *own) {
  struct sockaddr_in bound = {.sin_family = AF_INET};
  int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (listener < 0) return -1;
  /* Listening without a bind takes a free port on every address. */
  if (listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) != 0) {
    close(listener);
    return -1;
  }
  *own = (tcp_endpoint){.port = bound.sin_port};
  list_own_addresses(interfaces, own);
  return listener;
}

static bool is_own(struct in_addr address, const struct ifaddrs *all) {
  for (const struct ifaddrs *one = all; one; one = one->ifa_next)
    if (one->ifa_addr && one->ifa_addr->sa_family == AF_INET &&
        ((const struct sockaddr_in *)one->ifa_addr)->sin_addr.s_addr == address.s_addr)
      return true;
  return false;
}

/* Every host may have the same address on a bridge such as docker0. That address leads to this
 * host, where anyone could listen on the peer's port. A peer with no other address is this host. */
static tcp_endpoint without_own_addresses(const tcp_endpoint *peer) {
  tcp_endpoint result = {.port = peer->port};
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0) return result;
  int count = 0;
  for (int i = 0; i < MAX_TCP_ADDRESSES && peer->addresses[i].s_addr; i++)
    if (!is_own(peer->addresses[i], all)) result.addresses[count++] = peer->addresses[i];
  freeifaddrs(all);
  return count > 0 ? result : *peer;
}

int tcp_connect(const tcp_endpoint *peer, int timeout_ms) {
  tcp_endpoint target = without_own_addresses(peer);
  struct pollfd attempts[MAX_TCP_ADDRESSES];
  int count = 0;
  for (; count < MAX_TCP_ADDRESSES && target.addresses[count].s_addr; count++) {
    struct sockaddr_in to = {AF_INET, target.port, target.addresses[count], {0}};
    attempts[count] =
        (struct pollfd){socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), POLLOUT, 0};
    (void)connect(attempts[count].fd, (struct sockaddr *)&to, sizeof to);
  }
  int connection = -1;
  for (int left = count;
       connection < 0 && left > 0 && poll(attempts, (nfds_t)count, timeout_ms) > 0;)
    for (int i = 0; i < count && connection < 0; i++) {
      if (!attempts[i].revents) continue;
      if (attempts[i].revents == POLLOUT)
        connection = attempts[i].fd;
      else
        close(attempts[i].fd);
      attempts[i].fd = -1;
      left--;
    }
  for (int i = 0; i < count; i++)
    if (attempts[i].fd >= 0) close(attempts[i].fd);
  return connection;
}
