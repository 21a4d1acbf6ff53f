/* NCCL's API. Each call checks the preconditions that the real NCCL has. */
#include "tests/doubles/nccl_transport.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_COMMUNICATORS = 256, MAX_QUEUED = 4096 };

typedef enum phase { STARTING, READY, ISSUING, FINALIZING, FINALIZED, DESTROYED } phase;

/* A communicator is never freed, so that a use after its destruction is caught. */
struct ncclComm {
  phase phase;
  bool is_blocking, was_polled, is_connected[CALL_KINDS];
  ncclResult_t failure;
  int rank, ranks, gpu, file;
  shared_segment *shared;
  pthread_t progress_thread;
  group issuing;
  cudaStream_t stream;
  uint64_t queued;
  work_id work_ids[MAX_QUEUED];
};

typedef struct queued_group {
  ncclComm_t comm;
  group calls;
} queued_group;

static struct ncclComm communicators[MAX_COMMUNICATORS];
static int communicator_count;
static _Thread_local int group_depth;
static _Thread_local ncclComm_t group_comm;
/* In NCCL 2.19 to 2.25, a non-blocking call leaves its communicator in a thread-local list, even
 * once polling shows that the call has ended. A call on another communicator then crashes. */
static _Thread_local ncclComm_t left_in_group_list;

static rank_state *own_state(ncclComm_t comm) { return &comm->shared->rank_states[comm->rank]; }

/* An aborted NCCL kernel still signals that its data is ready, so the peers' kernels can complete
 * with garbage. */
static bool has_aborted_peer(ncclComm_t comm, const group *calls) {
  for (int peer = 0; peer < comm->ranks; peer++) {
    const rank_state *theirs = &comm->shared->rank_states[peer];
    if (theirs->aborted >= calls->number && theirs->begun < calls->number) return true;
  }
  return false;
}

static bool run_group(void *argument) {
  const queued_group *self = argument;
  ncclComm_t comm = self->comm;
  if (comm->phase == DESTROYED || has_aborted_peer(comm, &self->calls)) {
    abort_group_calls(comm->rank, &self->calls);
    if (comm->phase != DESTROYED) own_state(comm)->ended = self->calls.number;
    return true;
  }
  return faults.network == NETWORK_WORKS &&
         run_group_calls(comm->shared, comm->rank, comm->ranks, &self->calls);
}

/* A real GPU makes progress while its host does something else. This thread runs the emulated GPU
 * whenever a peer is waiting for it. */
static void *progress_for_peers(void *argument) {
  ncclComm_t comm = argument;
  HOLD_LOCK;
  while (comm->phase != DESTROYED) {
    uint64_t next = own_state(comm)->ended + 1;
    bool is_awaited = false;
    for (int peer = 0; peer < comm->ranks; peer++)
      is_awaited |= comm->shared->rank_states[peer].begun >= next;
    if (!is_awaited || next > comm->queued || !advance(comm->work_ids[next % MAX_QUEUED]))
      pause_unlocked(500);
  }
  return NULL;
}

/* ---- Non-blocking calls in progress. Each finish_ function returns whether its call has ended. */

static bool finish_starting(ncclComm_t comm) {
  const rank_state *rank_states = comm->shared->rank_states;
  for (int rank = 0; rank < comm->ranks; rank++) {
    if (rank_states[rank].gpu_plus_one == 0) return false;
    for (int other = 0; other < rank; other++)
      if (rank_states[other].gpu_plus_one == rank_states[rank].gpu_plus_one)
        comm->failure = ncclInvalidUsage;
  }
  return true;
}

static bool spans_hosts(ncclComm_t comm) {
  for (int peer = 0; peer < comm->ranks; peer++)
    if ((comm->shared->rank_states[peer].gpu_plus_one - 1) / MAX_GPUS !=
        gpu_identity(comm->gpu) / MAX_GPUS)
      return true;
  return false;
}

/* The first call of each kind allocates buffers and connects to the peers, so it waits until the
 * peers' hosts have issued the call too. */
static bool finish_issuing(ncclComm_t comm) {
  call_kind kind = comm->issuing.calls[0].kind;
  for (int peer = 0; peer < comm->ranks && !comm->is_connected[kind]; peer++)
    if (comm->shared->rank_states[peer].issued < comm->issuing.number) return false;
  counters.allocations += !comm->is_connected[kind];
  counters.calls_across_hosts += spans_hosts(comm);
  comm->is_connected[kind] = true;
  claim_stream(comm->stream, false);
  if (!follows(comm->stream, latest_nccl_work))
    violation("%s is not ordered after the NCCL call before it", call_names[kind]);
  if (++comm->queued - own_state(comm)->ended >= MAX_QUEUED)
    violation("the test has queued too many groups");
  queued_group work = {comm, comm->issuing};
  latest_nccl_work = comm->work_ids[comm->queued % MAX_QUEUED] =
      enqueue(call_names[kind], comm->stream, comm->gpu, run_group, &work, sizeof work);
  comm->issuing.count = 0;
  return true;
}

static ncclResult_t poll_call(ncclComm_t comm) {
  if (comm->phase == READY || comm->phase == FINALIZED)
    return faults.network == NETWORK_FAILS ? ncclRemoteError : comm->failure;
  bool is_finished = comm->was_polled;
  if (is_finished && comm->phase == STARTING) is_finished = finish_starting(comm);
  if (is_finished && comm->phase == ISSUING) is_finished = finish_issuing(comm);
  comm->was_polled = !is_finished;
  if (!is_finished) return ncclInProgress;
  comm->phase = comm->phase == FINALIZING ? FINALIZED : READY;
  return comm->failure;
}

static ncclResult_t begin_call(ncclComm_t comm, phase next) {
  if (left_in_group_list && left_in_group_list != comm)
    violation("NCCL 2.19 to 2.25 crash unless ncclCommCount ends another communicator's call");
  left_in_group_list = comm->is_blocking ? NULL : comm;
  comm->phase = next;
  ncclResult_t result = ncclInProgress;
  while (comm->is_blocking && (result = poll_call(comm)) == ncclInProgress) pause_unlocked(50);
  return result;
}

static void require_phase(const char *name, ncclComm_t comm, phase wanted) {
  static const char *const states[] = {"is still starting",      "is not finalized",
                                       "has a call in progress", "is being finalized",
                                       "is finalized",           "is destroyed"};
  if (!comm || comm->phase != wanted)
    violation("%s on a communicator that %s", name, states[comm ? comm->phase : DESTROYED]);
}

/* ---- Communicators. */

ncclResult_t ncclGetVersion(int *version) {
  *version = getenv_int("DOUBLE_NCCL_VERSION", NCCL_VERSION_CODE);
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a remote error" : "another error";
}

const char *ncclGetLastError(ncclComm_t comm) {
  (void)comm;
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
  int file = memfd_create("nccl-double", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(shared_segment)) != 0) return ncclSystemError;
  snprintf(uniqueId->internal, sizeof uniqueId->internal, "/proc/%d/fd/%d", (int)getpid(), file);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
  static const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  HOLD_LOCK;
  if (config->magic != defaults.magic || config->version < NCCL_VERSION(2, 14, 0) ||
      config->size < offsetof(ncclConfig_t, blocking) + sizeof config->blocking)
    violation("NCCL's config is not initialized");
  if (group_depth > 0) violation("init shares a group with communication");
  if (nranks > MAX_RANKS || communicator_count == MAX_COMMUNICATORS)
    violation("the test has too many ranks or communicators");
  int file = open(commId.internal, O_RDWR | O_CLOEXEC);
  shared_segment *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED) return ncclSystemError;
  ncclComm_t made = *comm = &communicators[communicator_count++];
  made->is_blocking = getenv_int("NCCL_COMM_BLOCKING", config->blocking != 0);
  made->rank = rank;
  made->ranks = nranks;
  made->gpu = current_gpu();
  made->file = file;
  made->shared = shared;
  own_state(made)->gpu_plus_one = gpu_identity(made->gpu) + 1;
  pthread_create(&made->progress_thread, NULL, progress_for_peers, made);
  counters.live_handles++;
  return begin_call(made, STARTING);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
  ncclConfig_t blocking = NCCL_CONFIG_INITIALIZER;
  return ncclCommInitRankConfig(comm, nranks, commId, rank, &blocking);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
  HOLD_LOCK;
  if (!comm || comm->phase == DESTROYED) require_phase(__func__, comm, READY);
  if (comm->phase != READY && comm->phase != FINALIZED && is_watchdog())
    violation("two threads use one communicator at once");
  *asyncError = poll_call(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
  HOLD_LOCK;
  if (!comm || comm->phase != FINALIZED) require_phase(__func__, comm, READY);
  if (left_in_group_list == comm) left_in_group_list = NULL;
  *count = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  HOLD_LOCK;
  require_phase(__func__, comm, READY);
  if (own_state(comm)->ended < comm->queued)
    violation("ncclCommFinalize would wait for queued work, with no deadline");
  return begin_call(comm, FINALIZING);
}

static ncclResult_t end_communicator(const char *name, ncclComm_t comm, bool is_clean) {
  {
    HOLD_LOCK;
    if (!comm || comm->phase == DESTROYED || (is_clean && !comm->is_blocking))
      require_phase(name, comm, FINALIZED);
    while (!is_clean && faults.abort_blocks) pause_unlocked(100000);
    if (comm->phase == ISSUING) claim_stream(comm->stream, false);
    if (left_in_group_list == comm) left_in_group_list = NULL;
    if (!is_clean && !gpu_has_sticky_error()) own_state(comm)->aborted = comm->queued;
    comm->phase = DESTROYED;
    counters.live_handles--;
    /* An abort frees memory, and so waits for the kernels of every other communicator. */
    if (!is_clean) finish_all_streams();
  }
  pthread_join(comm->progress_thread, NULL);
  munmap(comm->shared, sizeof *comm->shared);
  close(comm->file);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end_communicator(__func__, comm, true); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return end_communicator(__func__, comm, false); }

/* ---- Communication. */

static ncclResult_t issue(ncclComm_t comm) {
  comm->issuing.number = ++own_state(comm)->issued;
  claim_stream(comm->stream, true);
  return begin_call(comm, ISSUING);
}

ncclResult_t ncclGroupStart(void) {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  HOLD_LOCK;
  if (group_depth == 0) return ncclInvalidUsage;
  ncclComm_t comm = group_comm;
  if (--group_depth > 0 || !comm) return ncclSuccess;
  group_comm = NULL;
  return issue(comm);
}

static void check_buffers(const call *one, int rank) {
  const char *name = call_names[one->kind];
  if (one->from_bytes > 0) require_gpu_memory(name, one->from, one->from_bytes);
  if (one->to_bytes > 0) require_gpu_memory(name, one->to, one->to_bytes);
  size_t own_part = (size_t)rank * one->bytes;
  bool is_in_place = one->from + (one->kind == REDUCE_SCATTER ? own_part : 0) ==
                     one->to + (one->kind == ALLGATHER ? own_part : 0);
  if (!is_in_place && one->from < one->to + one->to_bytes && one->to < one->from + one->from_bytes)
    violation("the buffers of %s overlap, but are not in place", name);
}

static ncclResult_t add_call(call one, size_t count, ncclComm_t comm, cudaStream_t stream) {
  HOLD_LOCK;
  require_phase(call_names[one.kind], comm, READY);
  if (nccl_type_bytes(one.type) == 0) violation("only bytes and floats up to 32 bits are modelled");
  if (one.peer < 0 || one.peer >= comm->ranks) violation("there is no rank %d", one.peer);
  one.bytes = count * nccl_type_bytes(one.type);
  if (count == 0 && one.kind != SEND && one.kind != RECEIVE) return ncclSuccess;
  one.from_bytes =
      one.kind == RECEIVE ? 0 : one.bytes * (size_t)(one.kind == REDUCE_SCATTER ? comm->ranks : 1);
  one.to_bytes =
      one.kind == SEND ? 0 : one.bytes * (size_t)(one.kind == ALLGATHER ? comm->ranks : 1);
  check_buffers(&one, comm->rank);
  if (comm->issuing.count == MAX_CALLS ||
      (group_comm && (group_comm != comm || comm->stream != stream)))
    violation("only groups of a few calls, on one communicator and stream, are modelled");
  comm->issuing.calls[comm->issuing.count++] = one;
  comm->stream = stream;
  if (group_depth == 0) return issue(comm);
  group_comm = comm;
  return ncclSuccess;
}

static ncclResult_t add_sum(call one, size_t count, ncclRedOp_t op, ncclComm_t comm,
                            cudaStream_t stream) {
  if (op != ncclSum || one.type == ncclUint8) violation("only sums of floats are modelled");
  if (nccl_type_bytes(one.type) == 2) counters.summed_16_bit_bytes += 2 * count;
  return add_call(one, count, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return add_call((call){BROADCAST, datatype, .peer = root, .from = sendbuff, .to = recvbuff},
                  count, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return add_call((call){ALLGATHER, datatype, .from = sendbuff, .to = recvbuff}, sendcount, comm,
                  stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return add_sum((call){ALLREDUCE, datatype, .from = sendbuff, .to = recvbuff}, count, op, comm,
                 stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return add_sum((call){REDUCE_SCATTER, datatype, .from = sendbuff, .to = recvbuff}, recvcount, op,
                 comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_call((call){SEND, datatype, .peer = peer, .from = sendbuff}, count, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_call((call){RECEIVE, datatype, .peer = peer, .to = recvbuff}, count, comm, stream);
}
