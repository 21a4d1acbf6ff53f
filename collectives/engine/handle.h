/* A handle tracks a submitted operation, or a group of them, until the caller has the result. */
#pragma once

#include "collectives/comm/communicator.h"
#include "core/containers/hash_table.h"
#include "core/device/gpu_device.h"

#include <halay/collectives.h>
#include <halay/param.h>
#include <stdatomic.h>

typedef struct op_engine op_engine;
typedef struct halay_process_set process_set;

/* The engine has two kinds beyond halay_op_kind. One is an exclusive call (exclusive_call.h). The
 * other is a task: a function of Halay's own that runs once all ranks have submitted its name. */
enum { OP_EXCLUSIVE_CALL = HALAY_BARRIER + 1, OP_TASK };

/* The part of an operation that must be equal on all ranks. It is compared and sent as bytes, so it
 * has no padding. */
typedef struct op_spec {
  int32_t kind, dtype, reduction, compression;
  int16_t on_gpu, ndim;
  int32_t root; /* a rank of the process set */
  double prescale, postscale;
  int64_t shape[HALAY_MAX_DIMS]; /* shape[0] is 0 if ranks may differ in rows */
} op_spec;

/* The part of an operation that is this rank's own. */
typedef struct op_data {
  const void *input;
  void *output;
  size_t output_bytes;
  int64_t input_rows, output_rows;
  int64_t *splits, *rows_by_rank; /* only if ranks may differ in rows */
  bool owns_output;
  void *(*allocate_output)(size_t bytes, void *user);
  void *user;
  const halay_handle *handle;
} op_data;

typedef enum handle_state { PENDING, DONE } handle_state; /* DONE comes after the callback */

struct halay_handle {
  const char *name;
  unsigned name_length, name_hash; /* computed once, for all look-ups */
  UT_hash_handle hh;               /* in the process set's `pending` */
  op_engine *engine;
  process_set *process_set;
  size_t count;
  op_spec *specs;
  op_data *data;
  /* Consecutive ready tasks of one group may leave their work to the last of them. */
  halay_status (*task)(void *user, bool is_last);
  const void *task_group;
  void (*on_done)(void *user, halay_handle *handle, halay_status status);
  void *user;

  /* For GPU operations. The event first marks that the inputs are ready, and later the results. */
  const gpu_device *device;
  stream_handle stream;
  event_handle event;

  _Atomic handle_state state;
  atomic_int owners; /* the engine until the handle is done, and the caller until it frees it */
  halay_status status;
  char *error;
  bool has_no_waiter; /* the caller asked for no handle */
  bool is_abandoned;  /* it failed only because a rank has left */
  bool may_be_in_use; /* after a fault, MPI or the GPU may still write the output */

  /* Only the engine uses the remaining fields. */
  halay_handle *next;          /* in a handle_queue */
  halay_handle *older, *newer; /* in the engine's list of unfinished handles */
  struct op_table_entry *entry;
  size_t parts_left;
  double admitted;     /* on the engine's clock */
  double submitted_at; /* this field and the next are only for the timeline */
  bool has_run;
  int warnings;
  bool has_no_deadline;        /* only an exclusive call may have none */
  _Atomic bool is_speculative; /* as in halay_op, until a wait for the handle begins */
};

typedef struct handle_queue {
  halay_handle *first, *last;
} handle_queue;

static inline void queue_push(handle_queue *queue, halay_handle *handle) {
  handle->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = handle;
  queue->last = handle;
}

/* Returns NULL if the queue is empty. */
static inline halay_handle *queue_pop(handle_queue *queue) {
  halay_handle *handle = queue->first;
  if (handle) queue->first = handle->next;
  return handle;
}

/* The handle is zeroed and has one owner. Each operation has room for `ranks` row counts. */
halay_status handle_create(const char *name, size_t count, size_t ranks, halay_handle **result);
/* The name is not copied. */
void handle_set_name(halay_handle *self, const char *name);
void handle_release(halay_handle *self);
/* Records the handle's first failure, with the thread's error text. */
void handle_note_failure(halay_handle *self, halay_status status);
/* Returns the handle's status, and makes its error text the thread's. */
halay_status handle_outcome(const halay_handle *handle);

/* These two run the program's callbacks. A callback may not wait for other handles. */
void handle_call_on_done(halay_handle *self, halay_status status);
void *handle_allocate_output(const op_data *data);
bool handle_is_in_on_done(const halay_handle *self);
/* Fails inside any callback but the handle's own on_done, because a wait there could keep an
 * exclusive call from beginning. */
halay_status handle_check_may_wait(const halay_handle *self, const char *call);

static inline bool has_ragged_rows(int kind) {
  return kind == HALAY_ALLGATHER || kind == HALAY_ALLTOALL;
}
/* The number of elements in the whole tensor, and in one row. */
size_t spec_length(const op_spec *spec);
size_t spec_row_length(const op_spec *spec);

const char *op_kind_name(int kind);
/* Writes a text such as "allreduce 'fc1/bias'". */
void describe_operation(int kind, const char *name, char *text, size_t bytes);
/* Writes a text such as "an allreduce (sum) of float32 [3, 4]". The root is a rank of `comm`. */
void describe_spec(const op_spec *spec, const communicator *comm, char *text, size_t bytes);
