/* TCP between a job's hosts, for the little that cannot go through MPI. */
#pragma once

#include <netinet/in.h>

enum { MAX_TCP_ADDRESSES = 16 };

/* Where a process listens. */
typedef struct tcp_endpoint {
  struct in_addr addresses[MAX_TCP_ADDRESSES]; /* the unused ones are 0 */
  in_port_t port;
} tcp_endpoint;

/* Listens on a free port. `own` gets the addresses of the `interfaces`, which are names with commas
 * between, or of all interfaces for NULL. Returns a non-blocking socket, or -1 with errno set. */
int tcp_listen(const char *interfaces, tcp_endpoint *own);
/* Tries all the addresses at once, since some may lead nowhere. Returns a non-blocking socket, or
 * -1 if none works. */
int tcp_connect(const tcp_endpoint *peer, int timeout_ms);
