/* Named collectives, like Horovod's. Ranks match operations by name, so they may submit them in any
 * order and from any thread. Every rank of the process set must submit each name with the same
 * shape, type and options, or all get HALAY_ERROR_MISMATCH. A name may be used again once its
 * operation is done. */
#ifndef HALAY_COLLECTIVES_H
#define HALAY_COLLECTIVES_H

#include <halay/context.h>
#include <halay/dtype.h>
#include <stdbool.h>

typedef struct halay_process_set halay_process_set;
typedef struct halay_handle halay_handle;

/* A tensor's "rows" are its first dimension. */
typedef enum halay_op_kind {
  HALAY_ALLREDUCE = 0,
  HALAY_ALLGATHER = 1, /* every rank's rows, in rank order; the row counts may differ */
  HALAY_BROADCAST = 2,
  HALAY_ALLTOALL = 3,      /* splits[r] rows go to rank r; the row counts may differ */
  HALAY_REDUCESCATTER = 4, /* an equal share of the rows; the first ranks get any left over */
  HALAY_BARRIER = 5        /* has no tensor */
} halay_op_kind;

typedef enum halay_reduction {
  HALAY_SUM = 0,
  HALAY_AVERAGE = 1,
  HALAY_MIN = 2,
  HALAY_MAX = 3,
  HALAY_PRODUCT = 4
} halay_reduction;

/* Halay copies the struct, the name, the shape and the splits. The tensors must be dense, and the
 * caller must not touch them until the operation is done. */
typedef struct halay_op {
  size_t size;
  halay_op_kind kind;
  halay_dtype dtype;
  const char *name;
  halay_process_set *process_set; /* default: all ranks */
  const int64_t *shape;           /* the input's shape; for a scalar, NULL with `ndim` 0 */
  int ndim;
  bool on_gpu; /* the tensors are in the memory of the context's GPU */

  /* An allreduce or a broadcast is in place if `input` is NULL or equals `output`. The other kinds
   * need an input that does not overlap `output`, which has room for `output_bytes`. If their
   * `output` is NULL, Halay allocates it or calls `allocate_output`. */
  const void *input;
  void *output;
  size_t output_bytes;
  void *stream; /* the cudaStream_t whose earlier work the operation waits for; default: stream 0 */

  halay_reduction reduction;
  halay_compression compression; /* the type in which a float32 or float64 allreduce travels */
  double prescale, postscale;    /* factors before and after a reduction; default: 1 */
  int root;                      /* a broadcast's root, as a rank of the context, not of the set */
  const int64_t *splits;         /* an alltoall's rows for each rank of the set; default: equal */

  /* Optional. Halay calls this once, when the operation ends, on its background thread or on any
   * thread that is inside a Halay call. The callback may submit operations, and may call halay_wait
   * and halay_result on this handle. Any other wait is refused. */
  void (*on_done)(void *user, halay_handle *handle, halay_status status);
  void *user;

  /* Optional. Allocates a NULL `output` of an allgather, alltoall or reducescatter once its size is
   * known, unless the size is 0. The caller owns the memory. Returning NULL fails the operation on
   * all ranks. The function runs on the same threads as `on_done`, and may not wait in Halay. On a
   * GPU, Halay writes the output only after the work that is on `stream` at that time, as a caching
   * allocator requires. */
  void *(*allocate_output)(size_t bytes, void *user);

  /* If not 0, other ranks may submit this late or never, and its deadline starts with a wait. */
  int64_t is_speculative;
} halay_op;

#define HALAY_OP_DEFAULTS .size = sizeof(halay_op)

/* Starts `count` operations, and returns without waiting. Several operations form a group, which
 * starts only as a whole and takes its name, process set, stream and callback from ops[0]. If
 * `handle` is NULL, Halay frees the handle when the group ends. The other ranks do not learn of an
 * error from this call, such as a name that is still pending. */
HALAY_API halay_status halay_submit(halay_context *context, const halay_op *ops, size_t count,
                                    halay_handle **handle);

/* Waits until the operation is done, and returns its status. On a GPU, "done" means queued, and
 * this call makes the operation's stream wait for the result. */
HALAY_API halay_status halay_wait(halay_handle *handle);
/* Waits like halay_wait, unless another rank needs this one first. That is so if a rank of the same
 * process set has submitted `name`, but not the operation of `handle`. The call then returns early
 * with `is_needed` set. Submit `name`, and then wait again. */
HALAY_API halay_status halay_wait_unless_needed(halay_handle *handle, const char *name,
                                                bool *is_needed);
/* Says whether halay_wait would return at once. Without MPI_THREAD_MULTIPLE, Halay has no
 * background thread, so this call also runs the operations that are ready. */
HALAY_API halay_status halay_poll(halay_handle *handle, bool *is_done);

typedef struct halay_op_result {
  size_t size;
  void *output;
  int64_t rows;
  const int64_t *rows_by_rank; /* for an allgather or an alltoall; otherwise NULL */
} halay_op_result;

#define HALAY_OP_RESULT_DEFAULTS .size = sizeof(halay_op_result)

/* Waits, then describes the output of the group's operation `index`. Memory that Halay allocated
 * for the output lasts as long as the handle. */
HALAY_API halay_status halay_result(halay_handle *handle, size_t index, halay_op_result *result);

/* Free every handle before halay_shutdown. Freeing does not cancel the operation. A GPU output that
 * Halay allocated is freed on the operation's stream, as by cudaFreeAsync, so that stream must
 * still exist and must not be cudaStreamPerThread. NULL is ignored. */
HALAY_API void halay_handle_free(halay_handle *handle);

/* ---- Blocking forms. */

/* Submits, waits and frees the handle. The caller must therefore supply each operation's output. */
HALAY_API halay_status halay_run(halay_context *context, const halay_op *ops, size_t count);

/* These calls work in place on `length` elements of host memory, over all ranks. */
HALAY_API halay_status halay_allreduce(halay_context *context, const char *name, void *values,
                                       int64_t length, halay_dtype dtype,
                                       halay_reduction reduction);
HALAY_API halay_status halay_broadcast(halay_context *context, const char *name, void *values,
                                       int64_t length, halay_dtype dtype, int root);
HALAY_API halay_status halay_barrier(halay_context *context, const char *name);

/* Says that this rank has run out of work, and waits with no deadline until all ranks have. Call it
 * between batches. Meanwhile the rank contributes zeros to sums and averages over all ranks, passes
 * barriers, and takes part in steps with no gradient. Its own operations over all ranks are
 * refused. `last_rank`, unless NULL, receives the rank that joined last. */
HALAY_API halay_status halay_join(halay_context *context, int *last_rank);

/* Fills in the tensors, type, shape and device of `op` from two DLTensor pointers, one of which may
 * be NULL. For a managed tensor, pass `&managed->dl_tensor`. The op points into the DLTensor's
 * shape, so keep the DLTensor until you have submitted the op. */
HALAY_API halay_status halay_op_from_dlpack(halay_op *op, const void *input, const void *output);

/* ---- Process sets. */

/* Collective over all ranks, members or not, which must list the same ranks, in any order. The
 * context owns the set. Members are numbered in the order of their ranks in the context. */
HALAY_API halay_status halay_process_set_add(halay_context *context, const int *ranks, size_t count,
                                             halay_process_set **set);
/* Collective over all ranks. Frees the set, and fails any of its pending operations that some
 * member has not submitted. */
HALAY_API halay_status halay_process_set_remove(halay_process_set *set);

/* halay_process_set_rank gives -1 on a rank that is not a member. */
HALAY_API int halay_process_set_rank(const halay_process_set *set);
HALAY_API int halay_process_set_size(const halay_process_set *set);

/* ---- The timeline, in Chrome's trace format. Both calls are collective, and only rank 0's `path`
 * is used. Rank 0 writes the file when the timeline stops or the context shuts down. If the write
 * fails, that call returns HALAY_ERROR_FILE on all ranks. */

HALAY_API halay_status halay_timeline_start(halay_context *context, const char *path);
HALAY_API halay_status halay_timeline_stop(halay_context *context);

#endif
