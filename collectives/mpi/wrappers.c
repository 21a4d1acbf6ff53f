#include "collectives/mpi/wrappers.h"

#include "collectives/mpi/abi.h"
#include "collectives/mpi/monitor.h"
#include "core/util.h"

static halay_status check(const char *function, int code) {
  if (code == 0) return HALAY_OK;
  char reason[MPI_ERROR_BYTES] = "";
  mpi.Error_string(code, reason, &(int){0});
  return FAIL(HALAY_ERROR_TRANSPORT, "%s failed: %s", function, reason);
}

/* MPI may crash in any call once a rank is lost. */
#define CALL(function, ...)                                                                        \
  (monitor_has_lost_rank() ? monitor_check() : check("MPI_" #function, mpi.function(__VA_ARGS__)))

halay_status mpi_from_option(int64_t option, mpi_communicator *comm) {
  comm->pointer = mpi.COMM_WORLD;
  if (option == 0) return HALAY_OK;
  /* Open MPI turns an invalid handle into NULL. NOLINTNEXTLINE(performance-no-int-to-ptr) */
  comm->pointer = mpi.Comm_f2c ? mpi.Comm_f2c((int)option) : (void *)(uintptr_t)(uint32_t)option;
  if (option != (int)option || !comm->pointer)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is not a result of MPI_Comm_c2f");
  if (comm->pointer == mpi.COMM_NULL)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is MPI_COMM_NULL");
  int is_inter = 0;
  mpi.Comm_test_inter(comm->pointer, &is_inter);
  if (is_inter) return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is an intercommunicator");
  return HALAY_OK;
}

halay_status mpi_rank_and_size(mpi_communicator comm, int *rank, int *size) {
  TRY(CALL(Comm_rank, comm.pointer, rank));
  return CALL(Comm_size, comm.pointer, size);
}

halay_status mpi_return_errors(mpi_communicator comm) {
  return CALL(Comm_set_errhandler, comm.pointer, mpi.ERRORS_RETURN);
}

halay_status mpi_pick_ranks(mpi_communicator comm, const int *ranks, size_t count,
                            mpi_communicator *result) {
  void *all = NULL;
  void *picked = NULL;
  TRY(CALL(Comm_group, comm.pointer, &all));
  TRY(CALL(Group_incl, all, (int)count, ranks, &picked));
  TRY(CALL(Comm_create_group, comm.pointer, picked, 0, &result->pointer));
  mpi.Group_free(&picked);
  mpi.Group_free(&all);
  return HALAY_OK;
}

/* Both splits give every rank the key 0, so that the ranks keep their order. */
halay_status mpi_split(mpi_communicator comm, int color, mpi_communicator *result) {
  TRY(CALL(Comm_split, comm.pointer, color < 0 ? UNDEFINED_COLOR : color, 0, &result->pointer));
  if (color < 0) result->pointer = NULL;
  return HALAY_OK;
}

halay_status mpi_split_by_host(mpi_communicator comm, mpi_communicator *result) {
  return CALL(Comm_split_type, comm.pointer, mpi.COMM_TYPE_SHARED, 0, mpi.INFO_NULL,
              &result->pointer);
}

halay_status mpi_free_communicator(mpi_communicator comm) { return CALL(Comm_free, &comm.pointer); }

halay_status mpi_allgather_in_place(mpi_communicator comm, void *data, size_t bytes_each) {
  return CALL(Allgather, mpi.IN_PLACE, 0, mpi.BYTE, data, (int)bytes_each, mpi.BYTE, comm.pointer);
}

halay_status mpi_post_send(mpi_communicator comm, const void *data, size_t bytes, int peer, int tag,
                           mpi_request *request) {
  return CALL(Isend, data, (int)bytes, mpi.BYTE, peer, tag, comm.pointer, &request->pointer);
}

halay_status mpi_post_receive(mpi_communicator comm, void *data, size_t bytes, int peer, int tag,
                              mpi_request *request) {
  return CALL(Irecv, data, (int)bytes, mpi.BYTE, peer, tag, comm.pointer, &request->pointer);
}

halay_status mpi_post_broadcast(mpi_communicator comm, void *data, size_t bytes, int root,
                                mpi_request *request) {
  return CALL(Ibcast, data, (int)bytes, mpi.BYTE, root, comm.pointer, &request->pointer);
}

halay_status mpi_post_bitwise_or(mpi_communicator comm, void *data, size_t bytes,
                                 mpi_request *request) {
  return CALL(Iallreduce, mpi.IN_PLACE, data, (int)bytes, mpi.BYTE, mpi.BOR, comm.pointer,
              &request->pointer);
}

halay_status mpi_post_duplicate(mpi_communicator comm, mpi_communicator *copy,
                                mpi_request *request) {
  return CALL(Comm_idup, comm.pointer, &copy->pointer, &request->pointer);
}

halay_status mpi_poll(mpi_request *request, bool *is_done) {
  int done = 1;
  if (request->pointer) TRY(CALL(Test, &request->pointer, &done, &(mpi_status){0}));
  if (done) request->pointer = NULL;
  *is_done = done;
  return HALAY_OK;
}

halay_status mpi_probe_length(mpi_communicator comm, int peer, int tag, size_t *bytes) {
  int has_arrived = 0;
  int count = 0;
  mpi_status envelope;
  TRY(CALL(Iprobe, peer, tag, comm.pointer, &has_arrived, &envelope));
  if (has_arrived) TRY(CALL(Get_count, &envelope, mpi.BYTE, &count));
  *bytes = (size_t)count;
  return HALAY_OK;
}

void mpi_try_send(mpi_communicator comm, const void *data, size_t bytes, int peer, int tag,
                  double deadline) {
  if (monitor_has_lost_rank()) return;
  void *request = NULL;
  int done = 0;
  int code = mpi.Isend(data, (int)bytes, mpi.BYTE, peer, tag, comm.pointer, &request);
  while (code == 0 && !done && now_seconds() < deadline)
    code = mpi.Test(&request, &done, &(mpi_status){0});
  if (code == 0 && !done) mpi.Request_free(&request);
}

int mpi_try_receive(mpi_communicator comm, void *data, size_t bytes, int tag) {
  int has_arrived = 0;
  mpi_status envelope;
  if (monitor_has_lost_rank() ||
      mpi.Iprobe(mpi.ANY_SOURCE, tag, comm.pointer, &has_arrived, &envelope) != 0 || !has_arrived)
    return -1;
  int sender = envelope.fields[mpi.source_index];
  int code = mpi.Recv(data, (int)bytes, mpi.BYTE, sender, tag, comm.pointer, &(mpi_status){0});
  return code == 0 ? sender : -1;
}
