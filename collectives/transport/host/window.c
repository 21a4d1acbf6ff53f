#include "collectives/transport/host/window.h"

#include "collectives/comm/call_check.h"
#include "core/os/pages.h"
#include "core/util.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

/* MPI's own shared-memory transport uses the same directory, and takes pages as it needs them. */
#define MPI_HEADROOM_PER_RANK (5 * MIB)

struct window {
  communicator *comm;
  mpi_window handle;
  char *parts;
  size_t stride;
  void *mapping; /* Halay's own mapping of the window; NULL if the system refused one */
  size_t mapping_bytes;
  bool has_given_mapping;
};

static const char *backing_directory(void) {
  const char *directory = getenv("OMPI_MCA_osc_sm_backing_directory");
  return directory ? directory : "/dev/shm";
}

/* Open MPI needs 5% more than the window's size to be free. With less, it fails on rank 0 and hangs
 * on the other ranks, so the ranks check for room first. */
static halay_status check_room(size_t bytes, int ranks) {
  struct statvfs disk;
  if (statvfs(backing_directory(), &disk) != 0)
    return FAIL(HALAY_ERROR_RESOURCE, "cannot use %s: %s", backing_directory(), strerror(errno));
  size_t needed = bytes + bytes / 16 + (size_t)ranks * MPI_HEADROOM_PER_RANK;
  size_t available = disk.f_flag & ST_RDONLY ? 0 : disk.f_bavail * disk.f_frsize;
  if (available >= needed) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, "%s has %zu MiB free, but %zu MiB are needed",
              backing_directory(), available / MIB, divide_up(needed, MIB));
}

/* MPI's base is only 8-byte aligned, and its mapping is not aligned for huge pages, so Halay maps
 * the pages again. Offsets count from the base's page, which is the same page in every process. */
static halay_status map_parts(window *self, size_t alignment) {
  char *base = NULL;
  TRY_MPI(self->comm, mpi_window_base(self->handle, &base));
  char *first_page = base - (uintptr_t)base % page_bytes();
  self->mapping = pages_alias(first_page, self->mapping_bytes);
  self->parts = (self->mapping ? (char *)self->mapping : first_page) + alignment;
  if (pages_claim(window_part(self, self->comm->topology.rank), self->stride)) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, "%s filled up while %zu MiB were being taken from it",
              backing_directory(), divide_up(self->mapping_bytes, MIB));
}

static halay_status share(window *self, size_t alignment) {
  communicator *comm = self->comm;
  TRY(share_status(comm, check_room(self->mapping_bytes, comm->topology.size)));
  /* The allocation blocks with no deadline, so it must come straight after a call check. */
  mpi_window handle = {0};
  halay_status own =
      mpi_allocate_window(comm->mpi, comm->topology.rank == 0 ? self->mapping_bytes : 0, &handle);
  /* A window that only some ranks got is dropped, since freeing it would wait for the others. */
  halay_status status = share_status(comm, own);
  if (own != HALAY_OK && comm_is_broken(comm))
    return prefix_error("MPI_Win_allocate_shared failed on this rank alone", status);
  TRY(status);
  self->handle = handle;
  return share_status(comm, map_parts(self, alignment));
}

static halay_status map_alone(window *self) {
  self->parts = self->mapping = pages_map(self->mapping_bytes);
  return self->mapping ? HALAY_OK : OUT_OF_MEMORY("a window");
}

static void destroy(window *self) {
  if (self->mapping && !self->has_given_mapping) pages_unmap(self->mapping, self->mapping_bytes);
  /* A failure must break the communicator, or the next window would wait for ranks still in this
   * call. */
  if (self->handle.pointer && !comm_is_broken(self->comm))
    comm_check_mpi(self->comm, mpi_free_window(self->handle));
  free(self);
}

halay_status window_create(communicator *comm, size_t bytes_each, region *result) {
  size_t alignment = bytes_each >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : page_bytes();
  size_t stride = round_up(max_size(bytes_each, 1), alignment);
  size_t total = alignment + stride * (size_t)comm->topology.size;

  window *made = malloc(sizeof *made);
  if (!made) return share_status(comm, OUT_OF_MEMORY("a shared window"));
  *made = (window){.comm = comm, .stride = stride, .mapping_bytes = total};
  halay_status status = comm->topology.size == 1 ? map_alone(made) : share(made, alignment);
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

bool window_give_mapping(window *self, void **mapping, size_t *bytes) {
  *mapping = self->mapping;
  *bytes = self->mapping_bytes;
  return self->has_given_mapping = self->mapping != NULL;
}

char *window_part(const window *self, int rank) {
  return self->parts + (size_t)rank * self->stride;
}
