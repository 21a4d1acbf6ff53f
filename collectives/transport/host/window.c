#include "collectives/transport/host/window.h"

#include "collectives/comm/call_check.h"
#include "core/os/pages.h"
#include "core/util.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define SHARED_FOLDER "/dev/shm"
/* MPI's own shared-memory transport uses the same folder, and takes pages as it needs them. */
#define MPI_HEADROOM_PER_RANK (5 * MIB)

struct window {
  communicator *comm;
  size_t stride;
  char *mapping;
  size_t mapping_bytes;
  bool has_given_mapping;
};

static halay_status check_room(size_t bytes, int ranks) {
  struct statvfs disk;
  if (statvfs(SHARED_FOLDER, &disk) != 0)
    return FAIL(HALAY_ERROR_RESOURCE, "cannot use " SHARED_FOLDER ": %s", strerror(errno));
  size_t needed = bytes + (size_t)ranks * MPI_HEADROOM_PER_RANK;
  size_t available = disk.f_flag & ST_RDONLY ? 0 : disk.f_bavail * disk.f_frsize;
  if (available >= needed) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, SHARED_FOLDER " has %zu MiB free, but %zu MiB are needed",
              available / MIB, divide_up(needed, MIB));
}

static halay_status map_file(window *self, const char *path, int flags) {
  int file = open(path, O_RDWR | O_CLOEXEC | flags, 0600);
  if (file >= 0 && ftruncate(file, (off_t)self->mapping_bytes) == 0)
    self->mapping = pages_map_file(file, self->mapping_bytes);
  int cause = errno;
  if (file >= 0) close(file);
  if (self->mapping) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, "cannot map %zu MiB of shared memory in " SHARED_FOLDER ": %s",
              divide_up(self->mapping_bytes, MIB), strerror(cause));
}

static halay_status create_file(window *self, const char *path) {
  TRY(check_room(self->mapping_bytes, self->comm->topology.size));
  return map_file(self, path, O_CREAT | O_EXCL);
}

static halay_status map_on_all_ranks(window *self, const char *path) {
  bool is_creator = self->comm->topology.rank == 0;
  TRY(share_status(self->comm, is_creator ? create_file(self, path) : HALAY_OK));
  return share_status(self->comm, is_creator ? HALAY_OK : map_file(self, path, 0));
}

static halay_status claim_own_part(window *self) {
  if (pages_claim(window_part(self, self->comm->topology.rank), self->stride)) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE,
              SHARED_FOLDER " filled up while %zu MiB were being taken from it",
              divide_up(self->mapping_bytes, MIB));
}

/* MPI_Win_allocate_shared would do this too, but it hangs when it fails on only some ranks. */
static halay_status share(window *self) {
  communicator *comm = self->comm;
  uint64_t name = 0;
  getentropy(&name, sizeof name); /* if this fails, O_EXCL still keeps jobs apart */
  /* Once this check has passed, every rank has unmapped the windows that it has released. */
  TRY(check_call(comm, &(call_check){.call = this_thread()->call, .number = name}));
  char path[64];
  snprintf(path, sizeof path, SHARED_FOLDER "/halay-%016" PRIx64, call_headers(comm)[0].number);
  halay_status status = map_on_all_ranks(self, path);
  /* Every rank unlinks the file, since any other rank may have been killed. */
  unlink(path);
  TRY(status);
  return share_status(comm, claim_own_part(self));
}

static halay_status map_alone(window *self) {
  self->mapping = pages_map(self->mapping_bytes);
  return self->mapping ? HALAY_OK : OUT_OF_MEMORY("a window");
}

static void destroy(window *self) {
  if (self->mapping && !self->has_given_mapping) pages_unmap(self->mapping, self->mapping_bytes);
  free(self);
}

halay_status window_create(communicator *comm, size_t bytes_each, region *result) {
  size_t alignment = bytes_each >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : page_bytes();
  size_t stride = round_up(max_size(bytes_each, 1), alignment);
  size_t total = stride * (size_t)comm->topology.size;

  window *made = malloc(sizeof *made);
  if (!made)
    return check_call(comm, &(call_check){.call = this_thread()->call,
                                          .status = OUT_OF_MEMORY("a shared window")});
  *made = (window){.comm = comm, .stride = stride, .mapping_bytes = total};
  halay_status status = comm->topology.size == 1 ? map_alone(made) : share(made);
  if (status == HALAY_OK)
    *result = (region){window_part(made, comm->topology.rank), bytes_each, made};
  else
    destroy(made);
  return status;
}

void window_release(host_transport *transport, region *memory) {
  (void)transport;
  if (memory->window) destroy(memory->window);
  *memory = (region){0};
}

void window_give_mapping(window *self, void **mapping, size_t *bytes) {
  *mapping = self->mapping;
  *bytes = self->mapping_bytes;
  self->has_given_mapping = true;
}

char *window_part(const window *self, int rank) {
  return self->mapping + (size_t)rank * self->stride;
}
