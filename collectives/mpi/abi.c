#include "collectives/mpi/abi.h"

#include "core/util.h"

#include <dlfcn.h>

_Static_assert(sizeof(void *) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "a pointer must be able to stand for MPICH's int handles");

mpi_library mpi;

/* NOLINTBEGIN(performance-no-int-to-ptr): MPI's ABIs define these numbers */
static const mpi_library mpich_constants = {.abi = ABI_MPICH,
                                            .COMM_WORLD = (void *)0x44000000,
                                            .COMM_NULL = (void *)0x04000000,
                                            .BYTE = (void *)0x4c00010d,
                                            .BOR = (void *)0x58000008,
                                            .ERRORS_RETURN = (void *)0x54000001,
                                            .INFO_NULL = (void *)0x1c000000,
                                            .IN_PLACE = (void *)-1,
                                            .ANY_SOURCE = -2,
                                            .COMM_TYPE_SHARED = 1,
                                            .source_index = 2};
/* Open MPI's handles are the addresses of its variables, which mpi_bind looks up. */
static const mpi_library open_mpi_constants = {.abi = ABI_OPEN_MPI,
                                               .IN_PLACE = (void *)1,
                                               .ANY_SOURCE = -1,
                                               .COMM_TYPE_SHARED = 0,
                                               .source_index = 0};
/* NOLINTEND(performance-no-int-to-ptr) */

typedef struct symbol {
  const char *name;
  void *field;
} symbol;

mpi_abi mpi_abi_of(void *library) {
  if (dlsym(library, "ompi_mpi_comm_world")) return ABI_OPEN_MPI;
  /* MPICH's mpi.h defines MPI_DUP_FN as this function, so all of MPICH's derivatives export it. */
  return dlsym(library, "MPIR_Dup_fn") ? ABI_MPICH : ABI_ANY;
}

static halay_status find_symbols(void *library, const symbol *symbols, size_t count) {
  for (const symbol *one = symbols; one < symbols + count; one++)
    if (!(*(void **)one->field = dlsym(library, one->name)))
      return FAIL(HALAY_ERROR_UNSUPPORTED, "halay_init: the MPI library has no %s", one->name);
  return HALAY_OK;
}

#define FUNCTION(name) ((symbol){"MPI_" #name, &found.name})

halay_status mpi_bind(void *library) {
  mpi_library found = mpi_abi_of(library) == ABI_OPEN_MPI ? open_mpi_constants : mpich_constants;
  const symbol common[] = {FUNCTION(Init_thread),
                           FUNCTION(Initialized),
                           FUNCTION(Finalize),
                           FUNCTION(Finalized),
                           FUNCTION(Query_thread),
                           FUNCTION(Get_library_version),
                           FUNCTION(Error_string),
                           FUNCTION(Comm_test_inter),
                           FUNCTION(Comm_rank),
                           FUNCTION(Comm_size),
                           FUNCTION(Comm_set_errhandler),
                           FUNCTION(Comm_group),
                           FUNCTION(Group_incl),
                           FUNCTION(Group_free),
                           FUNCTION(Comm_create_group),
                           FUNCTION(Comm_split),
                           FUNCTION(Comm_split_type),
                           FUNCTION(Comm_idup),
                           FUNCTION(Comm_free),
                           FUNCTION(Allgather),
                           FUNCTION(Isend),
                           FUNCTION(Irecv),
                           FUNCTION(Recv),
                           FUNCTION(Ibcast),
                           FUNCTION(Iallreduce),
                           FUNCTION(Iprobe),
                           FUNCTION(Get_count),
                           FUNCTION(Test),
                           FUNCTION(Request_free)};
  const symbol open_mpi_only[] = {FUNCTION(Comm_f2c),
                                  {"ompi_mpi_comm_world", &found.COMM_WORLD},
                                  {"ompi_mpi_comm_null", &found.COMM_NULL},
                                  {"ompi_mpi_byte", &found.BYTE},
                                  {"ompi_mpi_op_bor", &found.BOR},
                                  {"ompi_mpi_errors_return", &found.ERRORS_RETURN},
                                  {"ompi_mpi_info_null", &found.INFO_NULL}};
  TRY(find_symbols(library, common, LENGTH(common)));
  if (found.abi == ABI_OPEN_MPI) TRY(find_symbols(library, open_mpi_only, LENGTH(open_mpi_only)));
  mpi = found;
  return HALAY_OK;
}
