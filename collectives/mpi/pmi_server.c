#include "collectives/mpi/pmi_server.h"

#include "collectives/mpi/monitor.h"
#include "core/containers/hash.h"
#include "core/os/host_identity.h"
#include "core/util.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINE_BYTES = 2048 };

/* Replaces `all` with `bytes` from each rank. */
static halay_status allgather(const pmi_server *self, const void *own, size_t bytes, buffer *all) {
  const halay_options *options = self->options;
  TRY(buffer_reserve(all, bytes * (size_t)options->world_size));
  all->bytes = bytes * (size_t)options->world_size;
  for (;;) {
    int late_rank = -1;
    /* This text stays if the function fails without setting one. */
    halay_fail(HALAY_ERROR_TRANSPORT, "it gave no reason");
    halay_status status =
        options->allgather(options->allgather_user, own, all->data, bytes, &late_rank);
    if (status != HALAY_ERROR_TIMEOUT || late_rank < 0)
      return prefix_error("halay_init: the allgather failed", status);
    TRY(self->waiter.idle(self->waiter.argument, late_rank));
  }
}

typedef struct greeting {
  uint64_t random, host_id;
  int64_t rank, world_size;
} greeting;

static halay_status read_greetings(pmi_server *self, const greeting *all) {
  self->job_id = all[0].random;
  self->has_one_host = true;
  for (int64_t rank = 0; rank < self->options->world_size; rank++) {
    if (all[rank].rank != rank || all[rank].world_size != self->options->world_size)
      return FAIL(HALAY_ERROR_MISMATCH,
                  "halay_init: the process that should be rank %" PRId64 " of %" PRId64
                  " says that it is rank %" PRId64 " of %" PRId64
                  "; check each one's rank and world size",
                  rank, self->options->world_size, all[rank].rank, all[rank].world_size);
    self->has_one_host &= all[rank].host_id == self->host_id;
  }
  return HALAY_OK;
}

static halay_status start_monitor(const pmi_server *self, buffer *all) {
  int rank = (int)self->options->rank;
  tcp_endpoint own = {0};
  if (rank == 0) TRY(monitor_listen((int)self->options->world_size, self->job_id, &own));
  TRY(allgather(self, &own, sizeof own, all));
  return rank == 0 ? HALAY_OK
                   : monitor_connect(rank, self->job_id, (const tcp_endpoint *)all->data);
}

/* Containers of one host that each have their own /dev/shm count as separate hosts. */
static uint64_t own_host_id(void) {
  char host[IDENTITY_BYTES];
  struct stat shared_memory = {0};
  host_identity(host);
  stat("/dev/shm", &shared_memory);
  return hash_bytes(host, strlen(host), shared_memory.st_dev);
}

halay_status pmi_server_open(pmi_server *self, const halay_options *options, start_waiter waiter) {
  *self = (pmi_server){options, waiter, -1, -1, .host_id = own_host_id()};
  greeting own = {0, self->host_id, options->rank, options->world_size};
  int ends[2];
  if (getentropy(&own.random, sizeof own.random) != 0 ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    return FAIL(HALAY_ERROR_RESOURCE, "halay_init: cannot serve MPICH: %s", strerror(errno));
  self->server_fd = ends[0];
  self->client_fd = ends[1];
  buffer all = {0};
  halay_status status = allgather(self, &own, sizeof own, &all);
  if (status == HALAY_OK) status = read_greetings(self, (const greeting *)all.data);
  if (status == HALAY_OK && !self->has_one_host) status = start_monitor(self, &all);
  free(all.data);
  return status;
}

/* The parts of an allgather have one length, so each rank pads its puts with NULs. */
static halay_status share_puts(pmi_server *self, buffer *all) {
  buffer *own = &self->unshared_puts;
  TRY(allgather(self, &own->bytes, sizeof own->bytes, all));
  size_t longest = 0;
  for (int64_t rank = 0; rank < self->options->world_size; rank++)
    longest = max_size(longest, ((const size_t *)all->data)[rank]);
  if (longest == 0) return HALAY_OK;
  while (own->bytes < longest) TRY(buffer_append(own, "", 1));
  TRY(allgather(self, own->data, longest, all));
  own->bytes = 0;
  return buffer_append(&self->shared_puts, all->data, all->bytes);
}

/* A get ends with "key=KEY", and a put with "key=KEY value=VALUE". Returns NULL for no such key. */
static const char *find_value(const pmi_server *self, const char *get) {
  char wanted[LINE_BYTES + 8];
  const char *key = strstr(get, " key=");
  if (!key || self->shared_puts.bytes == 0) return NULL;
  size_t length = (size_t)snprintf(wanted, sizeof wanted, "%s value=", key);
  const char *put = memmem(self->shared_puts.data, self->shared_puts.bytes, wanted, length);
  return put ? put + length : NULL;
}

static bool is_command(const char *request, const char *name) {
  size_t length = strcspn(request, " ");
  return length == strlen(name) && strncmp(request, name, length) == 0;
}

#define REPLY(...) snprintf(reply, LINE_BYTES, __VA_ARGS__)

static halay_status handle_request(pmi_server *self, const char *request, char reply[LINE_BYTES]) {
  halay_status status = HALAY_OK;
  if (is_command(request, "cmd=init")) {
    REPLY("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n");
  } else if (is_command(request, "cmd=get_maxes")) {
    REPLY("cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=512\n");
  } else if (is_command(request, "cmd=get_appnum")) {
    REPLY("cmd=appnum appnum=0\n");
  } else if (is_command(request, "cmd=get_my_kvsname")) {
    /* MPICH names its shared memory after this, so jobs on one host need different names. */
    REPLY("cmd=my_kvsname kvsname=halay_%" PRIx64 "\n", self->job_id);
  } else if (is_command(request, "cmd=put")) {
    status = buffer_append(&self->unshared_puts, request, strlen(request) + 1);
    REPLY("cmd=put_result rc=0 msg=success\n");
  } else if (is_command(request, "cmd=get")) {
    const char *value = find_value(self, request);
    REPLY("cmd=get_result %s value=%s\n", value ? "rc=0 msg=success" : "rc=-1 msg=no_key",
          value ? value : "unknown");
  } else if (is_command(request, "cmd=barrier_in")) {
    buffer all = {0};
    status = share_puts(self, &all);
    free(all.data);
    REPLY("cmd=barrier_out\n");
  } else {
    status = FAIL(HALAY_ERROR_TRANSPORT, "halay_init: MPICH cannot start, and says '%s'", request);
  }
  return status;
}

halay_status pmi_server_answer(pmi_server *self) {
  if (poll(&(struct pollfd){self->server_fd, POLLIN, 0}, 1, 1) <= 0)
    return self->waiter.idle(self->waiter.argument, -1);
  /* MPICH writes each request in one piece, and then waits for the reply. */
  char request[LINE_BYTES] = "";
  char reply[LINE_BYTES];
  recv(self->server_fd, request, sizeof request - 1, 0);
  request[strcspn(request, "\n")] = '\0';
  TRY(handle_request(self, request, reply));
  send(self->server_fd, reply, strlen(reply), MSG_NOSIGNAL);
  return HALAY_OK;
}

void pmi_server_free(pmi_server *self) {
  free(self->unshared_puts.data);
  free(self->shared_puts.data);
}
