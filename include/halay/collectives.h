/* Named collectives, in the manner of Horovod's.
 *
 * Ranks pair operations by name, so they may submit them in any order and from any thread. Each
 * rank of the process set submits each name, with the same shape, type and options; if they differ,
 * all get HALAY_ERROR_MISMATCH. A name may be used again once its operation is done. */
#ifndef HALAY_COLLECTIVES_H
#define HALAY_COLLECTIVES_H

#include <halay/context.h>
#include <halay/dtype.h>
#include <stdbool.h>

typedef struct halay_process_set halay_process_set;
typedef struct halay_handle halay_handle;

/* "Rows" are the first dimension. */
typedef enum halay_op_kind {
  HALAY_ALLREDUCE = 0,
  HALAY_ALLGATHER = 1, /* every rank's rows, in rank order; ranks may have different numbers */
  HALAY_BROADCAST = 2,
  HALAY_ALLTOALL = 3,      /* splits[r] rows go to rank r; ranks may have different numbers */
  HALAY_REDUCESCATTER = 4, /* each rank gets rows / ranks of the result, the first ranks one more */
  HALAY_BARRIER = 5        /* has no tensor */
} halay_op_kind;

typedef enum halay_reduction {
  HALAY_SUM = 0,
  HALAY_AVERAGE = 1,
  HALAY_MIN = 2,
  HALAY_MAX = 3,
  HALAY_PRODUCT = 4
} halay_reduction;

/* The struct, name, shape and splits are copied. The tensors are dense, and are Halay's until the
 * operation is done. */
typedef struct halay_op {
  size_t size;
  halay_op_kind kind;
  halay_dtype dtype;
  const char *name;
  halay_process_set *process_set; /* default: all ranks */
  const int64_t *shape;           /* the input's; NULL, with `ndim` 0, for one number */
  int ndim;
  bool on_gpu; /* the tensors are in the memory of the context's GPU */

  /* An allreduce or a broadcast is in place if `input` is NULL or `output`. The others need an
   * input apart from their output, which has room for `output_bytes`; if it is NULL, Halay
   * allocates it, or asks `allocate_output`. */
  const void *input;
  void *output;
  size_t output_bytes;
  void *stream; /* a cudaStream_t: the operation follows its earlier work; default: the default */

  halay_reduction reduction;
  halay_compression compression; /* what an allreduce of float32 or float64 sends */
  double prescale, postscale;    /* factors before and after a reduction; default: 1 */
  int root;                      /* of a broadcast, as a rank of the context */
  const int64_t *splits;         /* one for each rank of the set; default: equal */

  /* Optional. Runs once, as the operation ends, on any thread that is in Halay or on Halay's own.
   * It may submit operations, and call halay_wait and halay_result on this handle; any other wait
   * is refused. */
  void (*on_done)(void *user, halay_handle *handle, halay_status status);
  void *user;

  /* Optional. Gives the memory for the NULL `output` of an allgather, alltoall or reducescatter
   * once its size is known, unless that is 0; the caller keeps and frees it. NULL fails the
   * operation on all ranks. It runs on any thread that is in Halay or on Halay's own, and may not
   * wait in Halay. On a GPU the output is written only after the work that is on `stream` by then,
   * as a caching allocator requires. */
  void *(*allocate_output)(size_t bytes, void *user);
} halay_op;

#define HALAY_OP_DEFAULTS .size = sizeof(halay_op)

/* Starts `count` operations, and returns. More than one form a group, which has the name, process
 * set, stream and callback of the first, and starts only as a whole. With a NULL `handle` it is
 * freed as it ends. An error here, such as a name that is pending, stays on this rank. */
HALAY_API halay_status halay_submit(halay_context *context, const halay_op *ops, size_t count,
                                    halay_handle **handle);

/* Returns the operation's status once it is done. On a GPU "done" means queued: this makes the
 * operation's stream wait for the result. */
HALAY_API halay_status halay_wait(halay_handle *handle);
/* Whether halay_wait would return at once. Without MPI_THREAD_MULTIPLE, Halay has no thread of its
 * own, and this runs the operations that are ready. */
HALAY_API halay_status halay_poll(halay_handle *handle, bool *is_done);

typedef struct halay_op_result {
  size_t size;
  void *output;
  int64_t rows;
  const int64_t *rows_by_rank; /* of an allgather or an alltoall; otherwise NULL */
} halay_op_result;

#define HALAY_OP_RESULT_DEFAULTS .size = sizeof(halay_op_result)

/* Waits, then describes the output of the group's operation `index`. What Halay allocated for it
 * lasts as long as the handle. */
HALAY_API halay_status halay_result(halay_handle *handle, size_t index, halay_op_result *result);

/* Free every handle before halay_shutdown. An operation that is not done goes on. An output that
 * Halay allocated on a GPU is freed in the order of the operation's stream, as by cudaFreeAsync, so
 * that stream must still exist and must not be cudaStreamPerThread. NULL is ignored. */
HALAY_API void halay_handle_free(halay_handle *handle);

/* ---- Blocking forms. */

/* Submits, waits and frees; so each operation needs its own output. */
HALAY_API halay_status halay_run(halay_context *context, const halay_op *ops, size_t count);

/* In place, on `length` elements of host memory, over all ranks. */
HALAY_API halay_status halay_allreduce(halay_context *context, const char *name, void *values,
                                       int64_t length, halay_dtype dtype,
                                       halay_reduction reduction);
HALAY_API halay_status halay_broadcast(halay_context *context, const char *name, void *values,
                                       int64_t length, halay_dtype dtype, int root);
HALAY_API halay_status halay_barrier(halay_context *context, const char *name);

/* Says that this rank has run out of work, and waits with no deadline until all have. Meanwhile it
 * gives zeros to the sums and averages of all ranks, passes their barriers, and takes their steps
 * with no gradient; its own operations over all ranks are refused. No batch may be half done.
 * `last_rank`, unless NULL, becomes the rank that joined last. */
HALAY_API halay_status halay_join(halay_context *context, int *last_rank);

/* Fills in the tensors, type, shape and device of `op` from two DLTensor pointers, of which one may
 * be NULL; of a managed tensor, pass `&managed->dl_tensor`. The op points at their shape, and the
 * caller keeps them. */
HALAY_API halay_status halay_op_from_dlpack(halay_op *op, const void *input, const void *output);

/* ---- Process sets. */

/* Collective over all ranks, members or not, with the same list in any order. The context owns the
 * result. Ranks within the set count up in the context's order. */
HALAY_API halay_status halay_process_set_add(halay_context *context, const int *ranks, size_t count,
                                             halay_process_set **set);
/* Likewise, and frees the set. A pending operation that some member has not submitted fails. */
HALAY_API halay_status halay_process_set_remove(halay_process_set *set);

/* This rank's place in the set, or -1 if it is no member; and the number of members. */
HALAY_API int halay_process_set_rank(const halay_process_set *set);
HALAY_API int halay_process_set_size(const halay_process_set *set);

/* ---- The timeline, in Chrome's trace format. Both are collective. Rank 0 writes the file at its
 * own `path`, when the timeline stops or the context shuts down. If it cannot, that call returns
 * HALAY_ERROR_FILE on all ranks. */

HALAY_API halay_status halay_timeline_start(halay_context *context, const char *path);
HALAY_API halay_status halay_timeline_stop(halay_context *context);

#endif
