#include "collectives/mpi/monitor.h"

#include "core/os/threads.h"
#include "core/util.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_RANK = -1, CONNECT_TIMEOUT_MS = 10000, SPARE_CONNECTIONS = 16 };

typedef enum news { SENDER_IS_NEEDED, SENDER_MAY_EXIT, RANK_IS_LOST } news;

typedef struct message {
  uint64_t job_id;
  int32_t news, rank; /* the lost rank, or else the sender */
} message;

/* The process at the far end of a socket. */
typedef struct peer {
  int rank; /* NO_RANK until its first message */
  bool may_exit;
} peer;

/* On rank 0 the first socket is the listener. Any other rank has one socket. */
static struct {
  pthread_mutex_t lock; /* keeps the program's sends apart from the thread's changes */
  uint64_t job_id;
  int rank, count, capacity;
  struct pollfd *sockets;
  peer *peers;
} monitor = {.lock = PTHREAD_MUTEX_INITIALIZER};
static atomic_int lost_rank = NO_RANK;

bool monitor_has_lost_rank(void) { return lost_rank != NO_RANK; }

halay_status monitor_check(void) {
  if (lost_rank == NO_RANK) return HALAY_OK;
  return FAIL(HALAY_ERROR_TRANSPORT,
              "rank %d has ended without halay_shutdown, or its host is lost", lost_rank);
}

static void send_to_peers(news kind, int rank) {
  pthread_mutex_lock(&monitor.lock);
  message sent = {monitor.job_id, kind, rank};
  for (int i = 0; i < monitor.count; i++)
    if (monitor.peers[i].rank != NO_RANK)
      send(monitor.sockets[i].fd, &sent, sizeof sent, MSG_NOSIGNAL);
  pthread_mutex_unlock(&monitor.lock);
}

void monitor_set_needed(bool is_needed) {
  send_to_peers(is_needed ? SENDER_IS_NEEDED : SENDER_MAY_EXIT, monitor.rank);
}

/* With these, the kernel also closes a connection whose far host has been silent for a minute. */
static void set_options(int connection) {
  setsockopt(connection, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
  setsockopt(connection, IPPROTO_TCP, TCP_KEEPIDLE, &(int){10}, sizeof(int));
  setsockopt(connection, IPPROTO_TCP, TCP_KEEPINTVL, &(int){10}, sizeof(int));
  setsockopt(connection, IPPROTO_TCP, TCP_KEEPCNT, &(int){5}, sizeof(int));
  setsockopt(connection, SOL_SOCKET, SO_RCVLOWAT, &(int){sizeof(message)}, sizeof(int));
}

static void close_socket(int index) {
  monitor.peers[index].rank = NO_RANK;
  close(monitor.sockets[index].fd);
  monitor.sockets[index].fd = -1;
}

/* A forked child, such as a data loader, would keep the connections open after this process ends.
 */
static void close_all_sockets(void) {
  for (int i = 0; i < monitor.count; i++)
    if (monitor.sockets[i].fd >= 0) close_socket(i);
}

static void accept_connection(void) {
  int connection = accept4(monitor.sockets[0].fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (connection < 0 && (errno == EMFILE || errno == ENFILE)) nap(0.5);
  if (connection < 0) return;
  int index = 1;
  while (index < monitor.count && monitor.sockets[index].fd >= 0) index++;
  set_options(connection);
  if (index == monitor.capacity) {
    close(connection);
    return;
  }
  monitor.sockets[index] = (struct pollfd){connection, POLLIN, 0};
  monitor.peers[index] = (peer){.rank = NO_RANK};
  monitor.count += index == monitor.count;
}

/* Returns the lost rank that the socket tells of, or NO_RANK. */
static int read_socket(int index) {
  message got = {0};
  peer *sender = &monitor.peers[index];
  if (recv(monitor.sockets[index].fd, &got, sizeof got, 0) != sizeof got ||
      got.job_id != monitor.job_id) {
    int lost = sender->may_exit ? NO_RANK : sender->rank;
    close_socket(index);
    return lost;
  }
  if (got.news == RANK_IS_LOST) return got.rank;
  *sender = (peer){got.rank, got.news == SENDER_MAY_EXIT};
  return NO_RANK;
}

static void *watch(void *unused) {
  pthread_setname_np(pthread_self(), "halay-monitor");
  while (lost_rank == NO_RANK) {
    if (poll(monitor.sockets, (nfds_t)monitor.count, -1) < 0) continue;
    pthread_mutex_lock(&monitor.lock);
    for (int i = 0; i < monitor.count && lost_rank == NO_RANK; i++) {
      if (!monitor.sockets[i].revents) continue;
      if (monitor.rank == 0 && i == 0)
        accept_connection();
      else
        lost_rank = read_socket(i);
    }
    pthread_mutex_unlock(&monitor.lock);
  }
  send_to_peers(RANK_IS_LOST, lost_rank);
  return unused;
}

static halay_status start_watching(int rank, int first_socket, int capacity, uint64_t job_id) {
  monitor.sockets = calloc((size_t)capacity, sizeof *monitor.sockets);
  monitor.peers = calloc((size_t)capacity, sizeof *monitor.peers);
  if (!monitor.sockets || !monitor.peers) return OUT_OF_MEMORY("watching the ranks");
  monitor.sockets[0] = (struct pollfd){first_socket, POLLIN, 0};
  monitor.peers[0].rank = rank == 0 ? NO_RANK : 0;
  monitor.job_id = job_id;
  monitor.rank = rank;
  monitor.count = 1;
  monitor.capacity = capacity;
  monitor_set_needed(true);
  pthread_t thread;
  if (start_thread_without_signals(&thread, watch, NULL) != 0)
    return FAIL(HALAY_ERROR_RESOURCE, "halay_init: cannot start a thread");
  pthread_detach(thread);
  pthread_atfork(NULL, NULL, close_all_sockets);
  return HALAY_OK;
}

halay_status monitor_listen(int size, uint64_t job_id, tcp_endpoint *address) {
  int listener = tcp_listen(NULL, address);
  if (listener < 0)
    return FAIL(HALAY_ERROR_RESOURCE, "halay_init: cannot listen for the ranks: %s",
                strerror(errno));
  return start_watching(0, listener, size + SPARE_CONNECTIONS, job_id);
}

halay_status monitor_connect(int rank, uint64_t job_id, const tcp_endpoint *address) {
  int connection = tcp_connect(address, CONNECT_TIMEOUT_MS);
  if (connection < 0)
    return FAIL(HALAY_ERROR_TRANSPORT,
                "halay_init: rank %d cannot reach rank 0 at any of its IPv4 addresses, on port %d; "
                "the hosts must allow TCP between them on all ports",
                rank, ntohs(address->port));
  set_options(connection);
  return start_watching(rank, connection, 1, job_id);
}
