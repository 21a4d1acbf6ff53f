/* The part of MPI that Halay uses, for both ABIs in use: Open MPI's and MPICH's. Declaring it here
 * lets one build of Halay load whichever MPI a job needs.
 *
 * A handle is a pointer in Open MPI and an int in MPICH. The little-endian 64-bit machines that
 * Halay runs on pass both in one word, so a pointer serves for both, provided that it is NULL
 * before MPICH writes an int into it. */
#pragma once

#include "core/status.h"

#include <stdbool.h>

typedef enum mpi_abi { ABI_ANY, ABI_OPEN_MPI, ABI_MPICH } mpi_abi;

/* Both ABIs agree on the first two. The last two are the greater of their lengths of texts. */
enum { THREAD_MULTIPLE = 3, UNDEFINED_COLOR = -32766 };
enum { MPI_ERROR_BYTES = 512, MPI_VERSION_BYTES = 8192 };

/* This has room for the MPI_Status of either ABI. */
typedef struct mpi_status {
  _Alignas(size_t) int fields[6];
} mpi_status;

/* Each field has the name of MPI's function or constant, without "MPI_". */
typedef struct mpi_library {
  int (*Init_thread)(int *argc, char ***argv, int required, int *provided);
  int (*Initialized)(int *flag);
  int (*Finalize)(void);
  int (*Finalized)(int *flag);
  int (*Query_thread)(int *provided);
  int (*Get_library_version)(char *version, int *length);
  int (*Error_string)(int code, char *text, int *length);
  void *(*Comm_f2c)(int comm); /* NULL for MPICH, whose C handles are its Fortran handles */
  int (*Comm_test_inter)(void *comm, int *flag);
  int (*Comm_rank)(void *comm, int *rank);
  int (*Comm_size)(void *comm, int *size);
  int (*Comm_set_errhandler)(void *comm, void *handler);
  int (*Comm_group)(void *comm, void **group);
  int (*Group_incl)(void *group, int count, const int *ranks, void **result);
  int (*Group_free)(void **group);
  int (*Comm_create_group)(void *comm, void *group, int tag, void **result);
  int (*Comm_split)(void *comm, int color, int key, void **result);
  int (*Comm_split_type)(void *comm, int type, int key, void *info, void **result);
  int (*Comm_idup)(void *comm, void **result, void **request);
  int (*Comm_free)(void **comm);
  int (*Allgather)(const void *send, int send_count, void *send_type, void *receive, int count,
                   void *type, void *comm);
  int (*Isend)(const void *data, int count, void *type, int peer, int tag, void *comm,
               void **request);
  int (*Irecv)(void *data, int count, void *type, int peer, int tag, void *comm, void **request);
  int (*Recv)(void *data, int count, void *type, int peer, int tag, void *comm, mpi_status *status);
  int (*Ibcast)(void *data, int count, void *type, int root, void *comm, void **request);
  int (*Iallreduce)(const void *send, void *receive, int count, void *type, void *op, void *comm,
                    void **request);
  int (*Iprobe)(int peer, int tag, void *comm, int *flag, mpi_status *status);
  int (*Get_count)(const mpi_status *status, void *type, int *count);
  int (*Test)(void **request, int *flag, mpi_status *status);
  int (*Request_free)(void **request);

  void *COMM_WORLD, *COMM_NULL, *BYTE, *BOR, *ERRORS_RETURN, *INFO_NULL, *IN_PLACE;
  int ANY_SOURCE, COMM_TYPE_SHARED;
  int source_index; /* of MPI_SOURCE in mpi_status.fields */
  mpi_abi abi;
} mpi_library;

/* The process's MPI. It is all zeros until mpi_bind succeeds. */
extern mpi_library mpi;

/* Both take a handle from dlopen, or RTLD_DEFAULT. A library with neither ABI gives ABI_ANY. */
mpi_abi mpi_abi_of(void *library);
halay_status mpi_bind(void *library);
