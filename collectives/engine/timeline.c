#include "collectives/engine/timeline.h"

#include "collectives/comm/call_check.h"
#include "collectives/engine/handle.h"
#include "core/json.h"
#include "core/util.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MAX_EVENT_BYTES (256 * MIB)
enum { CLOCK_READINGS = 16, QUOTED_BYTES = 6 * HALAY_MAX_NAME_BYTES + 3 };

/* ---- Events. Each begins with a comma. Times are whole numbers, which no locale can spoil. */

static long long nanoseconds(const timeline *self, double at) {
  return llround(fmax(at - self->origin, 0) * 1e9);
}

static bool append(timeline *self, const char *quoted, const char *kind, const char *phase,
                   long long at, const char *rest) {
  if (!quoted[0] || self->events.bytes >= MAX_EVENT_BYTES) return false;
  char event[QUOTED_BYTES + 256];
  int bytes = snprintf(
      event, sizeof event,
      ",\n{\"name\":%s,\"cat\":\"%s\",\"ph\":\"%s\",\"pid\":%d,\"tid\":0,\"ts\":%lld.%03lld,%s}",
      quoted, kind, phase, self->rank, at / 1000, at % 1000, rest);
  return buffer_append(&self->events, event, (size_t)bytes) == HALAY_OK;
}

void timeline_add_wait(timeline *self, const char *name, double began_at, double ended_at) {
  char quoted[QUOTED_BYTES];
  char rest[64];
  json_quote(name, quoted);
  size_t before = self->events.bytes;
  /* Waits overlap each other, which only events with an id may. */
  snprintf(rest, sizeof rest, "\"id\":\"%d.%zu\"", self->rank, self->event_count++);
  if (append(self, quoted, "waiting", "b", nanoseconds(self, began_at), rest) &&
      append(self, quoted, "waiting", "e", nanoseconds(self, ended_at), rest))
    return;
  self->events.bytes = before;
  self->dropped++;
}

void timeline_add_run(timeline *self, int kind, const char *name, double began_at,
                      double ended_at) {
  char quoted[QUOTED_BYTES];
  char rest[64];
  json_quote(name, quoted);
  long long start = nanoseconds(self, began_at);
  long long duration = nanoseconds(self, ended_at) - start;
  snprintf(rest, sizeof rest, "\"dur\":%lld.%03lld", duration / 1000, duration % 1000);
  self->dropped += !append(self, quoted, op_kind_name(kind), "X", start, rest);
}

static void name_the_rank(timeline *self, const communicator *comm) {
  char label[128];
  char quoted[6 * sizeof label + 3];
  char rest[sizeof quoted + 32];
  snprintf(label, sizeof label, "rank %d on %s", self->rank, comm_host_name(comm, self->rank));
  json_quote(label, quoted);
  snprintf(rest, sizeof rest, "\"args\":{\"name\":%s}", quoted);
  if (quoted[0]) append(self, "\"process_name\"", "", "M", 0, rest);
}

/* ---- Starting. */

/* Rank 0 reads its clock after this rank has entered one allgather, and before this rank leaves the
 * next. The narrowest such interval gives the offset between the two clocks. */
static halay_status find_origin(timeline *self, communicator *comm, double *readings) {
  double narrowest = INFINITY;
  double entered = 0;
  double roots_origin = 0;
  for (int i = 0; i < CLOCK_READINGS; i++) {
    double now = readings[self->rank] = now_seconds();
    TRY(comm_allgather(comm, readings, sizeof *readings));
    double left = now_seconds();
    if (i == 0) roots_origin = readings[0];
    if (i > 0 && left - entered < narrowest) {
      narrowest = left - entered;
      bool shares_clock = readings[0] >= entered && readings[0] <= left;
      self->origin = roots_origin + (shares_clock ? 0 : (entered + left) / 2 - readings[0]);
    }
    entered = now;
  }
  return HALAY_OK;
}

/* An earlier timeline may show why a job was restarted, so it moves to PATH.1, PATH.2 and so on. */
static bool keep_earlier_file(const char *path) {
  struct stat info;
  if (lstat(path, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size == 0) return true;
  char kept[VALUE_BYTES + 64];
  int number = 0;
  do snprintf(kept, sizeof kept, "%s.%d", path, ++number);
  while (lstat(kept, &info) == 0);
  return rename(path, kept) == 0;
}

static halay_status open_file(timeline *self) {
  if (self->rank != 0) return HALAY_OK;
  if (keep_earlier_file(self->path) && (self->file = fopen(self->path, "we"))) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "cannot write the timeline %.2000s: %s", self->path,
              strerror(errno));
}

halay_status timeline_start(timeline *self, communicator *comm, const char *path) {
  self->rank = comm->topology.rank;
  snprintf(self->path, sizeof self->path, "%s", path);
  TRY(comm_broadcast(comm, self->path, sizeof self->path, 0));
  if (!self->path[0]) return HALAY_OK;
  double *readings = calloc((size_t)comm->topology.size, sizeof *readings);
  halay_status status =
      share_status(comm, readings ? open_file(self) : OUT_OF_MEMORY("the timeline"));
  if (status == HALAY_OK) status = find_origin(self, comm, readings);
  comm_free_buffer(comm, readings);
  if (status == HALAY_OK) name_the_rank(self, comm);
  if (status != HALAY_OK) timeline_free(self);
  self->is_on = status == HALAY_OK;
  return status;
}

/* ---- Writing. */

void timeline_free(timeline *self) {
  self->is_on = false;
  if (self->file) fclose(self->file);
  free(self->events.data);
  self->file = NULL;
  self->events = (buffer){0};
  self->dropped = 0;
}

static void begin_file(const timeline *self, FILE *file) {
  fputs("[", file);
  if (self->events.bytes > 0) fwrite(self->events.data + 1, 1, self->events.bytes - 1, file);
}

static halay_status end_file(FILE *file, const char *path) {
  bool is_complete = fputs("\n]\n", file) >= 0 && !ferror(file);
  if (fclose(file) == 0 && is_complete) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE, "cannot write the timeline %.2000s: %s", path, strerror(errno));
}

/* Rank 0 receives and writes one rank's events at a time, in its own event buffer. */
static halay_status collect(timeline *self, communicator *comm, size_t *sizes,
                            sendrecv *sendrecvs) {
  int ranks = comm->topology.size;
  sizes[self->rank] = self->events.bytes;
  TRY(comm_allgather(comm, sizes, sizeof *sizes));
  size_t largest = 0;
  for (int rank = 0; rank < ranks; rank++) largest = max_size(largest, sizes[rank]);
  TRY(share_status(comm, self->rank == 0 ? buffer_reserve(&self->events, largest) : HALAY_OK));
  if (self->rank != 0) {
    sendrecvs[0] = (sendrecv){.from = self->events.data, .from_bytes = self->events.bytes};
    return comm_exchange(comm, sendrecvs);
  }
  begin_file(self, self->file);
  for (int rank = 1; rank < ranks; rank++) {
    sendrecvs[rank - 1] = (sendrecv){0};
    sendrecvs[rank] = (sendrecv){.to = self->events.data, .to_bytes = sizes[rank]};
    TRY(comm_exchange(comm, sendrecvs));
    fwrite(self->events.data, 1, sizes[rank], self->file);
  }
  FILE *file = self->file;
  self->file = NULL;
  return end_file(file, self->path);
}

halay_status timeline_stop(timeline *self, communicator *comm, const logger *log) {
  if (!self->is_on) return HALAY_OK;
  self->is_on = false;
  if (self->dropped > 0)
    log_write(log, HALAY_LOG_WARNING,
              "the timeline of rank %d is full, and lacks its last %zu events", self->rank,
              self->dropped);
  size_t *sizes = calloc((size_t)comm->topology.size, sizeof *sizes);
  sendrecv *sendrecvs = calloc((size_t)comm->topology.size, sizeof *sendrecvs);
  halay_status status =
      share_status(comm, sizes && sendrecvs ? HALAY_OK : OUT_OF_MEMORY("the timeline"));
  if (status == HALAY_OK) status = share_status(comm, collect(self, comm, sizes, sendrecvs));
  comm_free_buffer(comm, sizes);
  free(sendrecvs);
  if (!comm_is_broken(comm)) timeline_free(self);
  return status;
}

void timeline_salvage(timeline *self, const logger *log) {
  if (!self->is_on) return;
  self->is_on = false;
  if (self->file) {
    begin_file(self, self->file);
    end_file(self->file, self->path);
    self->file = NULL;
  }
  char path[VALUE_BYTES + 32];
  snprintf(path, sizeof path, "%s.rank%d", self->path, self->rank);
  FILE *file = keep_earlier_file(path) ? fopen(path, "we") : NULL;
  if (file) begin_file(self, file);
  if (file && end_file(file, path) == HALAY_OK)
    log_write(log, HALAY_LOG_WARNING, "the timeline of rank %d is in %.2000s", self->rank, path);
}
