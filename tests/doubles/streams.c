/* Streams and events whose work runs only when the host or another rank needs it. */
#include "tests/doubles/internal.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

/* Each GPU's legacy stream comes first. */
enum { MAX_STREAMS = MAX_GPUS + 24, MAX_RECORDED = 4096 };

/* For each stream, how much of its work must be done first. */
typedef struct frontier {
  uint64_t of[MAX_STREAMS];
} frontier;

typedef struct work {
  struct work *next;
  const char *name;
  frontier needs;
  work_function run;
  alignas(16) char argument[];
} work;

typedef struct CUstream_st {
  bool exists, is_non_blocking, is_claimed;
  int gpu;
  frontier reach; /* what its next work needs, its own earlier work included */
  uint64_t done;
  work *first, *last;
} queue;

struct CUevent_st {
  int gpu;
  frontier reach;
  bool was_asked;
};

typedef struct entry {
  const char *name;
  ticket own;
  frontier needs;
} entry;

ticket latest_nccl_work, running_work;
const char *running_work_name;
static const frontier *running_work_needs;
static frontier seen_by_host; /* which all later work therefore follows */
static queue queues[MAX_STREAMS];
static entry entries[MAX_RECORDED];
static int entry_count;

static int index_of(const queue *stream) { return (int)(stream - queues); }

static void merge(frontier *into, const frontier *other) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (other->of[i] > into->of[i]) into->of[i] = other->of[i];
}

static queue *find_stream(cudaStream_t handle) {
  if ((uintptr_t)handle <= (uintptr_t)cudaStreamLegacy) {
    queues[current_gpu()].gpu = current_gpu();
    return &queues[current_gpu()];
  }
  if ((uintptr_t)handle - (uintptr_t)queues >= sizeof queues || !handle->exists)
    violation("%p is no live stream", (void *)handle);
  return handle;
}

/* The legacy stream and ordinary ones wait for each other. */
static queue *use_stream(const char *user, cudaStream_t handle) {
  queue *stream = find_stream(handle);
  if (stream->is_claimed)
    violation("%s uses a stream on which an NCCL call is still in progress", user);
  if (stream->is_non_blocking) return stream;
  merge(&stream->reach, &queues[stream->gpu].reach);
  for (int i = MAX_GPUS; i < MAX_STREAMS && index_of(stream) < MAX_GPUS; i++)
    if (!queues[i].is_non_blocking && queues[i].gpu == stream->gpu)
      merge(&stream->reach, &queues[i].reach);
  return stream;
}

ticket enqueue(const char *name, cudaStream_t handle, int gpu, work_function run,
               const void *argument, size_t bytes) {
  queue *stream = use_stream(name, handle);
  if (stream->gpu != gpu)
    violation("%s for GPU %d uses a stream of GPU %d", name, gpu, stream->gpu);
  work *made = malloc(sizeof *made + bytes);
  if (!made) abort();
  merge(&stream->reach, &seen_by_host);
  *made = (work){.name = name, .needs = stream->reach, .run = run};
  if (bytes > 0) memcpy(made->argument, argument, bytes);
  *(stream->first ? &stream->last->next : &stream->first) = made;
  stream->last = made;
  ticket own = {index_of(stream), ++stream->reach.of[index_of(stream)]};
  if (entry_count < MAX_RECORDED) entries[entry_count++] = (entry){name, own, made->needs};
  return own;
}

bool is_done(ticket wanted) { return queues[wanted.stream].done >= wanted.position; }

/* NOLINTBEGIN(misc-no-recursion): work needs only earlier work */
static bool reach(const frontier *needs) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (!advance((ticket){i, needs->of[i]})) return false;
  return true;
}

bool advance(ticket wanted) {
  queue *stream = &queues[wanted.stream];
  while (!is_done(wanted)) {
    work *next = stream->first;
    if (is_gpu_ruined() || !reach(&next->needs)) return false;
    running_work = (ticket){wanted.stream, stream->done + 1};
    running_work_name = next->name;
    running_work_needs = &next->needs;
    if (!next->run(next->argument)) return false;
    stream->first = next->next;
    stream->done++;
    free(next);
  }
  return true;
}
/* NOLINTEND(misc-no-recursion) */

bool running_work_follows(ticket earlier) {
  return earlier.stream == running_work.stream ||
         running_work_needs->of[earlier.stream] >= earlier.position;
}

static bool is_reached(const frontier *needs) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (!is_done((ticket){i, needs->of[i]})) return false;
  return true;
}

static void block_until(frontier needs) {
  counters.host_waits += !is_reached(&needs);
  while (!reach(&needs) && !is_gpu_ruined()) pause_unlocked(50);
  merge(&seen_by_host, &needs);
}

void finish_all_streams(void) {
  frontier all = {0};
  for (int i = 0; i < MAX_STREAMS; i++) merge(&all, &queues[i].reach);
  block_until(all);
}

bool follows(cudaStream_t handle, ticket earlier) {
  return seen_by_host.of[earlier.stream] >= earlier.position ||
         find_stream(handle)->reach.of[earlier.stream] >= earlier.position;
}

void claim_stream(cudaStream_t handle, bool is_claimed) {
  find_stream(handle)->is_claimed = is_claimed;
}

/* ---- CUDA's calls. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
  CUDA_CALL;
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
  CUDA_CALL;
  (void)priority;
  int index = MAX_GPUS;
  while (index < MAX_STREAMS && (queues[index].exists || queues[index].first)) index++;
  if (index == MAX_STREAMS) violation("the test has made too many streams");
  queue *made = *pStream = &queues[index];
  *made = (queue){.exists = true,
                  .is_non_blocking = flags & cudaStreamNonBlocking,
                  .gpu = current_gpu(),
                  .done = made->done};
  made->reach.of[index] = made->done;
  counters.live_handles++;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  CUDA_CALL;
  use_stream(__func__, stream)->exists = false;
  counters.live_handles--;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CUDA_CALL;
  block_until(use_stream(__func__, stream)->reach);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  CUDA_CALL;
  finish_all_streams();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  CUDA_CALL;
  (void)flags;
  *event = calloc(1, sizeof **event);
  if (!*event) abort();
  (*event)->gpu = current_gpu();
  counters.events_created++;
  counters.live_handles++;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  CUDA_CALL;
  free(event);
  counters.live_handles--;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CUDA_CALL;
  const queue *recorded = use_stream(__func__, stream);
  if (recorded->gpu != event->gpu)
    violation("an event of GPU %d is recorded on GPU %d", event->gpu, recorded->gpu);
  event->reach = recorded->reach;
  event->was_asked = false;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  CUDA_CALL;
  (void)flags;
  queue *waiting = use_stream(__func__, stream);
  if (!counts_down(&faults.waits_until_dropped)) merge(&waiting->reach, &event->reach);
  return cudaSuccess;
}

/* It takes asking twice to make progress, and the watchdog's asking makes none. */
cudaError_t cudaEventQuery(cudaEvent_t event) {
  CUDA_CALL;
  if (may_spoil_a_capture()) violation("a query from the background would spoil a graph capture");
  if (is_watchdog()) return is_reached(&event->reach) ? cudaSuccess : cudaErrorNotReady;
  if (!is_reached(&event->reach) && !event->was_asked) {
    counters.host_waits++;
    event->was_asked = true;
    return cudaErrorNotReady;
  }
  if (!reach(&event->reach)) return cudaErrorNotReady;
  merge(&seen_by_host, &event->reach);
  return cudaSuccess;
}

/* ---- The record. */

void record_start(void) {
  HOLD_LOCK;
  entry_count = 0;
}

static bool do_nothing(void *argument) {
  (void)argument;
  return true;
}

void record_mark(const char *name, cudaStream_t stream) {
  HOLD_LOCK;
  enqueue(name, stream, current_gpu(), do_nothing, NULL, 0);
}

int record_count(const char *name) {
  if (entry_count == MAX_RECORDED) violation("the record is full");
  int count = 0;
  for (int i = 0; i < entry_count; i++) count += strcmp(entries[i].name, name) == 0;
  return count;
}

static const entry *find_entry(const char *name, int nth) {
  for (int i = 0; i < entry_count; i++)
    if (strcmp(entries[i].name, name) == 0 && nth-- == 0) return &entries[i];
  violation("the record has too few of '%s'", name);
}

bool record_waits_for(const char *later, int nth, const char *earlier, int mth) {
  ticket awaited = find_entry(earlier, mth)->own;
  return find_entry(later, nth)->needs.of[awaited.stream] >= awaited.position;
}
