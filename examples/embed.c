/* An MPI code that hands half of its ranks to Halay. The even ranks simulate, with MPI alone. Each
 * sends a measurement to its odd neighbour, and the odd ranks pool theirs through Halay. */
#include <halay/halay.h>
#include <mpi.h>
#include <stdio.h>

static void check(halay_status status) {
  if (status == HALAY_OK) return;
  fprintf(stderr, "%s\n", halay_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void analyse(MPI_Comm comm, int source_rank) {
  halay_context *context;
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(comm)},
                   &context));
  double mean;
  MPI_Recv(&mean, 1, MPI_DOUBLE, source_rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  double peak = mean;

  /* The "peak" operation runs in the background while the "mean" allreduce blocks. */
  halay_op op = {HALAY_OP_DEFAULTS, .name = "peak", .output = &peak, .dtype = HALAY_F64,
                 .reduction = HALAY_MAX};
  halay_handle *handle;
  check(halay_submit(context, &op, 1, &handle));
  check(halay_allreduce(context, "mean", &mean, 1, HALAY_F64, HALAY_AVERAGE));
  check(halay_wait(handle));
  halay_handle_free(handle);

  if (halay_rank(context) == 0) printf("mean %g, peak %g\n", mean, peak);
  check(halay_shutdown(context));
}

int main(int argc, char **argv) {
  int provided;
  int rank;
  int size;
  /* Without MPI_THREAD_MULTIPLE, operations advance only while the program is in a Halay call. */
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size % 2 != 0) check(halay_fail(HALAY_ERROR_ARGUMENT, "this needs an even number of ranks"));
  MPI_Comm half;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);

  double measurement = 10.0 + rank;
  if (rank % 2 == 0)
    MPI_Send(&measurement, 1, MPI_DOUBLE, rank + 1, 0, MPI_COMM_WORLD);
  else
    analyse(half, rank - 1);
  MPI_Comm_free(&half);
  return MPI_Finalize();
}
