/* A context connects this process to the job's other ranks. Create one before anything else. */
#ifndef HALAY_CONTEXT_H
#define HALAY_CONTEXT_H

#include <halay/status.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct halay_context halay_context;

typedef enum halay_log_level {
  HALAY_LOG_DEBUG = 0,
  HALAY_LOG_INFO = 1,
  HALAY_LOG_WARNING = 2,
  HALAY_LOG_ERROR = 3
} halay_log_level;
/* A log function may run on any thread, and must not call Halay. */
typedef void (*halay_log_function)(void *user, halay_log_level level, const char *message);

/* Gathers `bytes` from `own` on every rank into `all`, in the order of the ranks. It may block. Or
 * it may return HALAY_ERROR_TIMEOUT within 0.2 s, with `*late_rank` set to a rank that it lacks.
 * Halay then calls it again with the same arguments, and names that rank if the wait grows long.
 * Any other failure ends halay_init, with the text of the function's halay_fail. */
typedef halay_status (*halay_allgather_function)(void *user, const void *own, void *all,
                                                 size_t bytes, int *late_rank);

/* A field left at zero is read from the environment variable HALAY_ plus its name in capitals.
 * device, the functions and the fields that say who the ranks are have no variable. docs/api.md
 * lists all settings. */
typedef struct halay_options {
  size_t size;
  int64_t mpi_comm;      /* MPI_Comm_c2f(comm), so mpi.h is not needed; default: all ranks */
  const char *device;    /* where tensors live: cpu (default), cuda, cuda:N, auto or deferred */
  const char *transport; /* auto, shared-memory, messages or nccl */
  const char *kernels;   /* CPU kernels: auto, reference, avx2, avx512 or neon */
  int64_t threads;       /* default: this rank's share of the cores */
  int64_t fusion_bytes;  /* the largest fused allreduce; default: 64 MiB */
  double stall_warning_seconds; /* a wait for another rank warns after this; default: 60 */
  double timeout_seconds;       /* the wait fails after this; INFINITY is never; default: 600 */
  const char *replica_check;    /* on (default) or off */
  const char *timeline;         /* a path; records a timeline from the start */
  const char *summary;          /* on or off (default); logs where the time went, at shutdown */
  const char *log_level;        /* debug, info (default), warning or error */
  halay_log_function log;       /* default: a line on stderr */
  void *log_user;
  /* Only these ranks of mpi_comm form the context, in this order. halay_init fails on any other. */
  const int *ranks;
  size_t rank_count;
  /* Halay calls this every 50 ms of a wait, on one of the caller's threads. Returning true breaks
   * the context on all ranks. The function must not call Halay. */
  bool (*should_cancel)(void *user);
  void *cancel_user;
  /* on or off (default). With "on", a fault that finds NCCL work in flight ends the job, so that
   * the program cannot go on with that work's undefined results. */
  const char *exit_on_abort;
  /* With an allgather, the job needs no MPI launcher: this process is `rank` of `world_size`.
   * Halay calls the function only within the process's first halay_init, on the caller's thread. */
  int64_t rank, world_size;
  halay_allgather_function allgather;
  void *allgather_user;
} halay_options;

/* halay_options options = {HALAY_OPTIONS_DEFAULTS, .threads = 4}; */
#define HALAY_OPTIONS_DEFAULTS .size = sizeof(halay_options)

/* Collective. Halay works on a duplicate of the communicator, so it does not disturb the caller's
 * messages. If MPI is not running, Halay starts it, and finalizes it when the process exits. A
 * process that no launcher started is rank 0 of 1. */
HALAY_API halay_status halay_init(const halay_options *options, halay_context **context);

/* Collective. Waits for the other ranks with no deadline, then frees the context and its
 * optimizers. Other ranks' calls that still need this rank fail. This call fails if a last
 * checkpoint or a timeline cannot be written. A broken context's memory stays allocated, because
 * MPI may still write to it. Whatever the status, all handles become invalid. NULL is ignored. */
HALAY_API halay_status halay_shutdown(halay_context *context);
/* Leaves halay_shutdown to the exit of the process, for a program that cannot know its exit status
 * in advance, such as an interpreter. If that status is 0, the context shuts down, and a failure
 * there makes the status 1. With any other status the rank exits at once, so that the launcher
 * reports this rank, and not one that failed for lack of it. The program must not use the context
 * again. */
HALAY_API halay_status halay_shutdown_at_exit(halay_context *context);

/* Each returns -1 for a NULL context. "Local" means on this host. */
HALAY_API int halay_rank(const halay_context *context);
HALAY_API int halay_size(const halay_context *context);
HALAY_API int halay_local_rank(const halay_context *context);
HALAY_API int halay_local_size(const halay_context *context);
HALAY_API int halay_host_count(const halay_context *context);
HALAY_API int halay_thread_count(const halay_context *context);
/* "Cross" means among the ranks that have the same local rank as this one. */
HALAY_API int halay_cross_rank(const halay_context *context);
HALAY_API int halay_cross_size(const halay_context *context);

/* Whether MPI lets several threads make calls at once; false for NULL. */
HALAY_API bool halay_allows_threads(const halay_context *context);
/* The MPI library that Halay has loaded, such as "Open MPI v4.1.4". */
HALAY_API const char *halay_mpi_version(const halay_context *context);

/* The names of the CPU kernels in use, and of the transport that the next commit will try. */
HALAY_API const char *halay_kernels_name(const halay_context *context);
HALAY_API const char *halay_transport_name(const halay_context *context);

#endif
