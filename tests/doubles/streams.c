/* Streams and events whose work runs only when the host or another rank needs it. */
#include "tests/doubles/internal.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

/* The first MAX_GPUS streams are the GPUs' legacy default streams. */
enum { MAX_STREAMS = MAX_GPUS + 24, MAX_TRACE_LENGTH = 4096 };

/* For each stream, the number of its work items that must have finished. */
typedef struct vector_clock {
  uint64_t of[MAX_STREAMS];
} vector_clock;

typedef struct work {
  struct work *next;
  const char *name;
  vector_clock dependencies;
  work_function run;
  alignas(16) char argument[];
} work;

typedef struct CUstream_st {
  bool exists, is_non_blocking, is_claimed;
  int gpu;
  vector_clock clock; /* what the stream's next work waits for, its own earlier work included */
  uint64_t done;
  work *first, *last;
} stream_state;

struct CUevent_st {
  int gpu;
  vector_clock clock;
  bool was_queried;
};

typedef struct trace_entry {
  const char *name;
  work_id own;
  vector_clock dependencies;
} trace_entry;

work_id latest_nccl_work, running_work;
const char *running_work_name;
static const vector_clock *running_work_dependencies;
static vector_clock host_clock; /* the host has waited for this, so all later work follows it */
static stream_state streams[MAX_STREAMS];
static trace_entry trace[MAX_TRACE_LENGTH];
static int trace_length;

static int index_of(const stream_state *stream) { return (int)(stream - streams); }

static void merge(vector_clock *into, const vector_clock *other) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (other->of[i] > into->of[i]) into->of[i] = other->of[i];
}

static stream_state *find_stream(cudaStream_t handle) {
  if ((uintptr_t)handle <= (uintptr_t)cudaStreamLegacy) {
    streams[current_gpu()].gpu = current_gpu();
    return &streams[current_gpu()];
  }
  if ((uintptr_t)handle - (uintptr_t)streams >= sizeof streams || !handle->exists)
    violation("%p is no live stream", (void *)handle);
  return handle;
}

/* The legacy default stream and streams without cudaStreamNonBlocking wait for each other. */
static stream_state *use_stream(const char *user, cudaStream_t handle) {
  stream_state *stream = find_stream(handle);
  if (stream->is_claimed)
    violation("%s uses a stream on which an NCCL call is still in progress", user);
  if (stream->is_non_blocking) return stream;
  merge(&stream->clock, &streams[stream->gpu].clock);
  for (int i = MAX_GPUS; i < MAX_STREAMS && index_of(stream) < MAX_GPUS; i++)
    if (!streams[i].is_non_blocking && streams[i].gpu == stream->gpu)
      merge(&stream->clock, &streams[i].clock);
  return stream;
}

work_id enqueue(const char *name, cudaStream_t handle, int gpu, work_function run,
                const void *argument, size_t bytes) {
  stream_state *stream = use_stream(name, handle);
  if (stream->gpu != gpu)
    violation("%s for GPU %d uses a stream of GPU %d", name, gpu, stream->gpu);
  work *made = malloc(sizeof *made + bytes);
  if (!made) abort();
  merge(&stream->clock, &host_clock);
  *made = (work){.name = name, .dependencies = stream->clock, .run = run};
  if (bytes > 0) memcpy(made->argument, argument, bytes);
  *(stream->first ? &stream->last->next : &stream->first) = made;
  stream->last = made;
  work_id own = {index_of(stream), ++stream->clock.of[index_of(stream)]};
  if (trace_length < MAX_TRACE_LENGTH)
    trace[trace_length++] = (trace_entry){name, own, made->dependencies};
  return own;
}

bool is_done(work_id wanted) { return streams[wanted.stream].done >= wanted.position; }

/* NOLINTBEGIN(misc-no-recursion): work needs only earlier work */
static bool advance_to(const vector_clock *dependencies) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (!advance((work_id){i, dependencies->of[i]})) return false;
  return true;
}

bool advance(work_id wanted) {
  stream_state *stream = &streams[wanted.stream];
  while (!is_done(wanted)) {
    work *next = stream->first;
    if (gpu_has_sticky_error() || !advance_to(&next->dependencies)) return false;
    running_work = (work_id){wanted.stream, stream->done + 1};
    running_work_name = next->name;
    running_work_dependencies = &next->dependencies;
    if (!next->run(next->argument)) return false;
    stream->first = next->next;
    stream->done++;
    free(next);
  }
  return true;
}
/* NOLINTEND(misc-no-recursion) */

bool running_work_follows(work_id earlier) {
  return earlier.stream == running_work.stream ||
         running_work_dependencies->of[earlier.stream] >= earlier.position;
}

static bool is_reached(const vector_clock *dependencies) {
  for (int i = 0; i < MAX_STREAMS; i++)
    if (!is_done((work_id){i, dependencies->of[i]})) return false;
  return true;
}

static void block_until(vector_clock dependencies) {
  counters.host_waits += !is_reached(&dependencies);
  while (!advance_to(&dependencies) && !gpu_has_sticky_error()) pause_unlocked(50);
  merge(&host_clock, &dependencies);
}

void finish_all_streams(void) {
  vector_clock all = {0};
  for (int i = 0; i < MAX_STREAMS; i++) merge(&all, &streams[i].clock);
  block_until(all);
}

bool follows(cudaStream_t handle, work_id earlier) {
  return host_clock.of[earlier.stream] >= earlier.position ||
         find_stream(handle)->clock.of[earlier.stream] >= earlier.position;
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
  while (index < MAX_STREAMS && (streams[index].exists || streams[index].first)) index++;
  if (index == MAX_STREAMS) violation("the test has made too many streams");
  stream_state *made = *pStream = &streams[index];
  *made = (stream_state){.exists = true,
                         .is_non_blocking = flags & cudaStreamNonBlocking,
                         .gpu = current_gpu(),
                         .done = made->done};
  made->clock.of[index] = made->done;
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
  block_until(use_stream(__func__, stream)->clock);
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
  const stream_state *recorded = use_stream(__func__, stream);
  if (recorded->gpu != event->gpu)
    violation("an event of GPU %d is recorded on GPU %d", event->gpu, recorded->gpu);
  event->clock = recorded->clock;
  event->was_queried = false;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  CUDA_CALL;
  (void)flags;
  stream_state *waiting = use_stream(__func__, stream);
  if (!counts_down(&faults.waits_until_dropped)) merge(&waiting->clock, &event->clock);
  return cudaSuccess;
}

/* The first query of an unfinished event returns cudaErrorNotReady, and the second runs the work.
 * Queries from the watchdog never run work. */
cudaError_t cudaEventQuery(cudaEvent_t event) {
  CUDA_CALL;
  if (may_invalidate_capture())
    violation("a query from the background would invalidate a graph capture");
  if (is_watchdog()) return is_reached(&event->clock) ? cudaSuccess : cudaErrorNotReady;
  if (!is_reached(&event->clock) && !event->was_queried) {
    counters.host_waits++;
    event->was_queried = true;
    return cudaErrorNotReady;
  }
  if (!advance_to(&event->clock)) return cudaErrorNotReady;
  merge(&host_clock, &event->clock);
  return cudaSuccess;
}

/* ---- The trace. */

void trace_start(void) {
  HOLD_LOCK;
  trace_length = 0;
}

static bool do_nothing(void *argument) {
  (void)argument;
  return true;
}

void trace_mark(const char *name, cudaStream_t stream) {
  HOLD_LOCK;
  enqueue(name, stream, current_gpu(), do_nothing, NULL, 0);
}

int trace_count(const char *name) {
  if (trace_length == MAX_TRACE_LENGTH) violation("the trace is full");
  int count = 0;
  for (int i = 0; i < trace_length; i++) count += strcmp(trace[i].name, name) == 0;
  return count;
}

static const trace_entry *find_entry(const char *name, int nth) {
  for (int i = 0; i < trace_length; i++)
    if (strcmp(trace[i].name, name) == 0 && nth-- == 0) return &trace[i];
  violation("the trace has too few of '%s'", name);
}

bool trace_waits_for(const char *later, int nth, const char *earlier, int mth) {
  work_id awaited = find_entry(earlier, mth)->own;
  return find_entry(later, nth)->dependencies.of[awaited.stream] >= awaited.position;
}
