#include "collectives/mpi/wrappers.h"

#include "core/util.h"

#include <mpi.h>

_Static_assert(sizeof(MPI_Comm) <= sizeof(mpi_communicator), "MPI's handles must fit in Halay's");

/* MPI's own handle inside one of Halay's. */
#define COMM(handle) (*(MPI_Comm *)(void *)&(handle))
#define REQUEST(handle) (*(MPI_Request *)(void *)&(handle))
#define WINDOW(handle) (*(MPI_Win *)(void *)&(handle))

static halay_status check(const char *function, int code) {
  if (code == MPI_SUCCESS) return HALAY_OK;
  char reason[MPI_MAX_ERROR_STRING] = "";
  MPI_Error_string(code, reason, &(int){0});
  return FAIL(HALAY_ERROR_TRANSPORT, "%s failed: %s", function, reason);
}

#define CALL(function, ...) check(#function, function(__VA_ARGS__))

halay_status mpi_from_option(int64_t option, mpi_communicator *comm) {
  /* The Fortran handle 0 is the world or invalid. Open MPI turns an invalid handle into NULL. */
  COMM(*comm) = option == 0 ? MPI_COMM_WORLD : MPI_Comm_f2c((MPI_Fint)option);
  if (option != (MPI_Fint)option || !COMM(*comm))
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is not a result of MPI_Comm_c2f");
  if (COMM(*comm) == MPI_COMM_NULL)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is MPI_COMM_NULL");
  int is_inter = 0;
  MPI_Comm_test_inter(COMM(*comm), &is_inter);
  if (is_inter) return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is an intercommunicator");
  return HALAY_OK;
}

halay_status mpi_rank_and_size(mpi_communicator comm, int *rank, int *size) {
  TRY(CALL(MPI_Comm_rank, COMM(comm), rank));
  return CALL(MPI_Comm_size, COMM(comm), size);
}

halay_status mpi_return_errors(mpi_communicator comm) {
  return CALL(MPI_Comm_set_errhandler, COMM(comm), MPI_ERRORS_RETURN);
}

halay_status mpi_pick_ranks(mpi_communicator comm, const int *ranks, size_t count,
                            mpi_communicator *result) {
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group picked = MPI_GROUP_NULL;
  TRY(CALL(MPI_Comm_group, COMM(comm), &all));
  TRY(CALL(MPI_Group_incl, all, (int)count, ranks, &picked));
  TRY(CALL(MPI_Comm_create_group, COMM(comm), picked, 0, &COMM(*result)));
  MPI_Group_free(&picked);
  MPI_Group_free(&all);
  return HALAY_OK;
}

/* Both splits give every rank the key 0, so that the ranks keep their order. */
halay_status mpi_split(mpi_communicator comm, int color, mpi_communicator *result) {
  TRY(CALL(MPI_Comm_split, COMM(comm), color < 0 ? MPI_UNDEFINED : color, 0, &COMM(*result)));
  if (color < 0) result->pointer = NULL;
  return HALAY_OK;
}

halay_status mpi_split_by_host(mpi_communicator comm, mpi_communicator *result) {
  return CALL(MPI_Comm_split_type, COMM(comm), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL,
              &COMM(*result));
}

halay_status mpi_free_communicator(mpi_communicator comm) {
  return CALL(MPI_Comm_free, &COMM(comm));
}

halay_status mpi_allgather_in_place(mpi_communicator comm, void *data, size_t bytes_each) {
  return CALL(MPI_Allgather, MPI_IN_PLACE, 0, MPI_BYTE, data, (int)bytes_each, MPI_BYTE,
              COMM(comm));
}

halay_status mpi_post_send(mpi_communicator comm, const void *data, size_t bytes, int peer, int tag,
                           mpi_request *request) {
  return CALL(MPI_Isend, data, (int)bytes, MPI_BYTE, peer, tag, COMM(comm), &REQUEST(*request));
}

halay_status mpi_post_receive(mpi_communicator comm, void *data, size_t bytes, int peer, int tag,
                              mpi_request *request) {
  return CALL(MPI_Irecv, data, (int)bytes, MPI_BYTE, peer, tag, COMM(comm), &REQUEST(*request));
}

halay_status mpi_post_broadcast(mpi_communicator comm, void *data, size_t bytes, int root,
                                mpi_request *request) {
  return CALL(MPI_Ibcast, data, (int)bytes, MPI_BYTE, root, COMM(comm), &REQUEST(*request));
}

halay_status mpi_post_bitwise_or(mpi_communicator comm, void *data, size_t bytes,
                                 mpi_request *request) {
  return CALL(MPI_Iallreduce, MPI_IN_PLACE, data, (int)bytes, MPI_BYTE, MPI_BOR, COMM(comm),
              &REQUEST(*request));
}

halay_status mpi_post_duplicate(mpi_communicator comm, mpi_communicator *copy,
                                mpi_request *request) {
  return CALL(MPI_Comm_idup, COMM(comm), &COMM(*copy), &REQUEST(*request));
}

halay_status mpi_poll(mpi_request *request, bool *is_done) {
  int done = 1;
  if (request->pointer) TRY(CALL(MPI_Test, &REQUEST(*request), &done, MPI_STATUS_IGNORE));
  if (done) request->pointer = NULL;
  *is_done = done;
  return HALAY_OK;
}

halay_status mpi_probe_length(mpi_communicator comm, int peer, int tag, size_t *bytes) {
  int has_arrived = 0;
  int count = 0;
  MPI_Status envelope;
  TRY(CALL(MPI_Iprobe, peer, tag, COMM(comm), &has_arrived, &envelope));
  if (has_arrived) TRY(CALL(MPI_Get_count, &envelope, MPI_BYTE, &count));
  *bytes = (size_t)count;
  return HALAY_OK;
}

void mpi_try_send(mpi_communicator comm, const void *data, size_t bytes, int peer, int tag,
                  double deadline) {
  MPI_Request request = MPI_REQUEST_NULL;
  int done = 0;
  int code = MPI_Isend(data, (int)bytes, MPI_BYTE, peer, tag, COMM(comm), &request);
  while (code == MPI_SUCCESS && !done && now_seconds() < deadline)
    code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  if (code == MPI_SUCCESS && !done) MPI_Request_free(&request);
}

int mpi_try_receive(mpi_communicator comm, void *data, size_t bytes, int tag) {
  int has_arrived = 0;
  MPI_Status envelope;
  if (MPI_Iprobe(MPI_ANY_SOURCE, tag, COMM(comm), &has_arrived, &envelope) != MPI_SUCCESS ||
      !has_arrived)
    return -1;
  int code =
      MPI_Recv(data, (int)bytes, MPI_BYTE, envelope.MPI_SOURCE, tag, COMM(comm), MPI_STATUS_IGNORE);
  return code == MPI_SUCCESS ? envelope.MPI_SOURCE : -1;
}

halay_status mpi_allocate_window(mpi_communicator comm, size_t own_bytes, mpi_window *window) {
  void *base = NULL;
  int code = MPI_Win_allocate_shared((MPI_Aint)own_bytes, 1, MPI_INFO_NULL, COMM(comm), &base,
                                     &WINDOW(*window));
  if (code == MPI_SUCCESS) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, "MPI_Win_allocate_shared failed with code %d", code);
}

halay_status mpi_window_base(mpi_window window, char **base) {
  TRY(CALL(MPI_Win_set_errhandler, WINDOW(window), MPI_ERRORS_RETURN));
  return CALL(MPI_Win_shared_query, WINDOW(window), 0, &(MPI_Aint){0}, &(int){0}, base);
}

halay_status mpi_free_window(mpi_window window) { return CALL(MPI_Win_free, &WINDOW(window)); }
