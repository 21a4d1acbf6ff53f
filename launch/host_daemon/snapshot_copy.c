#include "launch/host_daemon/snapshot_copy.h"

#include "cli/errors.h"
#include "core/os/tcp.h"
#include "launch/common/process.h"
#include "launch/common/strings.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RETRY_MS = 500 };

typedef struct copy_request {
  char key[KEY_BYTES], snapshot[SNAPSHOT_NAME_BYTES];
  int32_t part;
} copy_request;

typedef struct running_fetch {
  pid_t child;
  copy_request request;
} running_fetch;

/* A header precedes each file, and one with no name ends the part. */
typedef struct file_header {
  char name[sizeof((stored_file *)0)->name];
  int64_t bytes;
} file_header;

/* An endpoint is written as "KEY,PORT,ADDRESS,ADDRESS...". */
char *copier_listen(snapshot_copier *self, const char *interfaces) {
  uint64_t bits[2];
  if (getrandom(bits, sizeof bits, 0) != sizeof bits) return NULL;
  snprintf(self->key, sizeof self->key, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
  tcp_endpoint own;
  self->listener = tcp_listen(interfaces && !strchr(interfaces, '/') ? interfaces : NULL, &own);
  if (self->listener < 0) return NULL;
  /* accept then gives only connections whose request has arrived, so a stranger costs no child. */
  setsockopt(self->listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &self->timeout_seconds, sizeof(int));
  strlist fields = {0};
  strlist_add(&fields, "%s,%d", self->key, ntohs(own.port));
  for (int i = 0; i < MAX_TCP_ADDRESSES && own.addresses[i].s_addr; i++)
    strlist_add(&fields, "%s", inet_ntoa(own.addresses[i]));
  char *word = strlist_join(&fields, ",");
  strlist_clear(&fields);
  return word;
}

static tcp_endpoint parse_addresses(char *word) {
  tcp_endpoint peer = {.port = htons((uint16_t)strtol(strsep(&word, ","), NULL, 10))};
  for (int i = 0; i < MAX_TCP_ADDRESSES && word; i++)
    inet_aton(strsep(&word, ","), &peer.addresses[i]);
  return peer;
}

static void make_blocking(const snapshot_copier *self, int connection) {
  struct timeval limit = {.tv_sec = self->timeout_seconds};
  fcntl(connection, F_SETFL, 0);
  setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* ---- Sending. */

static bool send_part(const snapshot_store *store, const copy_request *request, int connection) {
  for (const stored_file *one = store->files; one < store->files + store->count; one++) {
    if (one->part != request->part || strcmp(one->snapshot, request->snapshot) != 0) continue;
    struct stat facts;
    if (fstat(one->fd, &facts) != 0) return false;
    file_header header = {.bytes = facts.st_size};
    memcpy(header.name, one->name, sizeof header.name);
    if (send(connection, &header, sizeof header, MSG_MORE) != sizeof header) return false;
    for (off_t at = 0; at < header.bytes;)
      if (sendfile(connection, one->fd, &at, (size_t)(header.bytes - at)) <= 0) return false;
  }
  return send(connection, &(file_header){0}, sizeof(file_header), 0) == sizeof(file_header);
}

/* The comparison takes the same time wherever the first difference is. */
static bool has_key(const snapshot_copier *self, const copy_request *request) {
  int differences = 0;
  for (size_t i = 0; i < KEY_BYTES; i++) differences |= self->key[i] ^ request->key[i];
  return differences == 0;
}

void copier_accept(const snapshot_copier *self) {
  int connection = accept4(self->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (connection < 0) return;
  copy_request request;
  if (recv(connection, &request, sizeof request, 0) == sizeof request && has_key(self, &request) &&
      process_fork() == 0) {
    request.snapshot[sizeof request.snapshot - 1] = '\0';
    make_blocking(self, connection);
    _exit(send_part(self->store, &request, connection) ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  close(connection);
}

/* ---- Receiving. */

static bool receive(int connection, void *to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t got = recv(connection, (char *)to + done, bytes - done, 0);
    if (got == 0 || (got < 0 && errno != EINTR))
      return fail("%s", got == 0          ? "the connection was closed"
                        : errno == EAGAIN ? "the connection fell silent"
                                          : strerror(errno));
    if (got > 0) done += (size_t)got;
  }
  return true;
}

static int create_file(const snapshot_store *store, const copy_request *request, const char *name) {
  char path[256];
  int start = snprintf(path, sizeof path, "%s/", store->folder);
  snprintf(path + start, sizeof path - (size_t)start, "%s/%.63s", request->snapshot, name);
  int daemon = daemon_send(CREATE_SNAPSHOT_FILE, request->part, path + start);
  bool exists = daemon_await(daemon, CREATE_SNAPSHOT_FILE, -1) == DAEMON_ANSWERED;
  if (daemon >= 0) close(daemon);
  return exists ? open(path, O_WRONLY | O_CLOEXEC) : -1;
}

static bool receive_file(int connection, int file, int64_t bytes) {
  char piece[1 << 17];
  bool is_written = file >= 0 && ftruncate(file, bytes) == 0;
  for (int64_t left = bytes; is_written && left > 0; left -= (int64_t)sizeof piece) {
    size_t length = left < (int64_t)sizeof piece ? (size_t)left : sizeof piece;
    if (!receive(connection, piece, length)) return false;
    is_written = write(file, piece, length) == (ssize_t)length;
  }
  return (is_written && close(file) == 0) || fail("cannot keep the copy: %s", strerror(errno));
}

static bool fetch(const snapshot_copier *self, const copy_request *request, tcp_endpoint peer) {
  int connection = tcp_connect(&peer, 1000 * self->timeout_seconds);
  if (connection < 0) return fail("cannot connect to port %d", ntohs(peer.port));
  make_blocking(self, connection);
  send(connection, request, sizeof *request, 0);
  for (file_header header; receive(connection, &header, sizeof header);) {
    if (!header.name[0]) return true;
    if (!receive_file(connection, create_file(self->store, request, header.name), header.bytes))
      break;
  }
  return false;
}

void copier_fetch(snapshot_copier *self, const message *msg) {
  char *rest = msg->text;
  copy_request request = {.part = msg->number};
  snprintf(request.snapshot, sizeof request.snapshot, "%s", strsep(&rest, " "));
  pid_t child = process_fork();
  if (child != 0) {
    self->fetches = reallocate(self->fetches, (self->fetch_count + 1) * sizeof *self->fetches);
    self->fetches[self->fetch_count++] = (running_fetch){child, request};
    return;
  }
  if (rest) snprintf(request.key, sizeof request.key, "%s", strsep(&rest, ","));
  if (rest && fetch(self, &request, parse_addresses(rest))) {
    daemon_tell(MSG_PART_COPIED, request.part, request.snapshot);
    _exit(EXIT_SUCCESS);
  }
  poll(NULL, 0, RETRY_MS); /* The supervisor asks again at once. */
  daemon_tell(MSG_COPY_FAILED, request.part,
              format_string("%s %s", request.snapshot, halay_last_error()));
  _exit(EXIT_FAILURE);
}

void copier_note_exit(snapshot_copier *self, pid_t child, int status, channel *supervisor) {
  for (running_fetch *one = self->fetches; one < self->fetches + self->fetch_count; one++) {
    if (one->child != child) continue;
    char *text = format_string("%s the copy %s", one->request.snapshot, describe_exit(status));
    if (WIFSIGNALED(status)) channel_send(supervisor, MSG_COPY_FAILED, one->request.part, text);
    free(text);
    *one = self->fetches[--self->fetch_count];
    return;
  }
}
