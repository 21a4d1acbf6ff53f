#include "collectives/engine/run_queue.h"

#include "collectives/engine/negotiation.h"
#include "collectives/ops/allreduce.h"
#include "collectives/ops/data_movement.h"
#include "core/device/dtype.h"
#include "core/os/float_mode.h"
#include "core/util.h"

typedef struct item {
  op_table_entry *entry;
  size_t part;
  bool has_run;
} item;

static item *items_of(const process_set *self) { return (item *)self->run_queue.data; }
static size_t item_count(const process_set *self) { return self->run_queue.bytes / sizeof(item); }
static const op_spec *spec_of(const item *one) { return &one->entry->expected.specs[one->part]; }

/* Returns NULL on a rank that has joined. */
static op_data *data_of(const item *one) {
  return one->entry->mine ? &one->entry->mine->data[one->part] : NULL;
}

static halay_status fill_run_queue(process_set *self) {
  for (size_t i = 0; i < self->op_table.ready.count; i++) {
    op_table_entry *entry = self->op_table.ready.items[i];
    if (entry->mine) entry->mine->parts_left = entry->expected.count;
    for (size_t part = 0; part < entry->expected.count; part++)
      TRY(buffer_append(&self->run_queue, &(item){entry, part, false}, sizeof(item)));
  }
  return HALAY_OK;
}

static bool can_fuse(const op_spec *a, const op_spec *b) {
  return b->kind == HALAY_ALLREDUCE && a->dtype == b->dtype && a->reduction == b->reduction &&
         a->compression == b->compression && a->on_gpu == b->on_gpu && a->prescale == b->prescale &&
         a->postscale == b->postscale;
}

/* Fills the engine's batch with the next item and those that fuse with it. */
static halay_status choose_batch(process_set *self) {
  op_engine *engine = self->engine;
  item *first = items_of(self) + self->next_to_run;
  size_t end = spec_of(first)->kind == HALAY_ALLREDUCE ? item_count(self) : self->next_to_run + 1;
  size_t width = dtype_bytes((halay_dtype)spec_of(first)->dtype);
  size_t bytes = 0;
  engine->batch.count = engine->segments.bytes = 0;
  for (item *one = first; one < items_of(self) + end && bytes < engine->settings->fusion_bytes;
       one++) {
    size_t length = spec_length(spec_of(one));
    if (one != first && (one->has_run || !can_fuse(spec_of(first), spec_of(one)) ||
                         bytes + length * width > engine->settings->fusion_bytes))
      continue;
    const op_data *data = data_of(one);
    bytes += length * width;
    one->has_run = true;
    if (data) TRY(list_append(&engine->batch, one->entry->mine));
    TRY(buffer_append(&engine->segments,
                      &(segment){data ? data->input : NULL, data ? data->output : NULL, length},
                      sizeof(segment)));
  }
  return HALAY_OK;
}

static halay_status await_inputs(const op_engine *engine, const op_resources *ops) {
  for (size_t i = 0; ops->gpu_transport && i < engine->batch.count; i++) {
    const halay_handle *handle = engine->batch.items[i];
    TRY(handle->device->wait(handle->device, ops->stream, handle->event));
  }
  return HALAY_OK;
}

static halay_status mark_results(const op_engine *engine, const op_resources *ops) {
  for (size_t i = 0; ops->gpu_transport && i < engine->batch.count; i++) {
    const halay_handle *handle = engine->batch.items[i];
    TRY(handle->device->record(handle->device, handle->event, ops->stream));
  }
  return HALAY_OK;
}

static halay_status run_task(const process_set *self, const item *one) {
  const halay_handle *task = one->entry->mine;
  const item *next = one + 1;
  bool has_sibling = next < items_of(self) + item_count(self) && spec_of(next)->kind == OP_TASK &&
                     next->entry->mine->task_group == task->task_group;
  return task->task(task->user, !has_sibling);
}

static halay_status run_batch(process_set *self, const item *first) {
  op_engine *engine = self->engine;
  const op_spec *spec = spec_of(first);
  if (spec->kind == HALAY_BARRIER) return HALAY_OK;
  if (spec->kind == OP_TASK) return run_task(self, first);
  op_resources *ops = NULL;
  /* A rank that has joined may have had no tensor on a GPU so far. */
  if (spec->on_gpu && engine_bind_gpu(engine, -1) != HALAY_OK)
    return comm_break_all(self->comm, HALAY_ERROR_DEVICE);
  TRY(op_resources_get(&self->resources, spec->on_gpu ? engine->gpu : NULL, &ops));
  TRY(await_inputs(engine, ops));
  const segment *tensors = (const segment *)engine->segments.data;
  size_t count = engine->segments.bytes / sizeof *tensors;
  halay_status status = spec->kind == HALAY_ALLREDUCE
                            ? run_allreduce(ops, spec, tensors, count, self->op_table.joined > 0)
                            : run_movement(ops, spec, data_of(first));
  /* Events are recorded after a failure too, since an output's free must follow its allocation. */
  if (!comm_is_broken(self->comm)) TRY(mark_results(engine, ops));
  return status;
}

static void finish_batch(process_set *self, halay_status status, double started_at,
                         double ended_at) {
  op_engine *engine = self->engine;
  for (size_t i = 0; i < engine->batch.count; i++) {
    halay_handle *handle = engine->batch.items[i];
    handle_note_failure(handle, status);
    /* The parts of a group are adjacent in the batch, and count as one run. */
    if (i == 0 || handle != engine->batch.items[i - 1])
      engine_note_run(engine, handle, started_at, ended_at);
    if (--handle->parts_left == 0) engine_finish(engine, handle);
  }
  while (self->next_to_run < item_count(self) && items_of(self)[self->next_to_run].has_run)
    self->next_to_run++;
  if (self->next_to_run == item_count(self)) process_set_end_round(self);
}

halay_status process_set_run_next(process_set *self) {
  op_engine *engine = self->engine;
  halay_status status = self->run_queue.bytes == 0 ? fill_run_queue(self) : HALAY_OK;
  const item *first = items_of(self) + self->next_to_run;
  if (status == HALAY_OK && spec_of(first)->kind == OP_EXCLUSIVE_CALL) {
    engine->is_call_granted = true;
    return HALAY_OK;
  }
  if (status == HALAY_OK) status = choose_batch(self);
  if (status != HALAY_OK) return comm_break_all(self->comm, HALAY_ERROR_TRANSPORT);

  char what[128];
  describe_operation(spec_of(first)->kind, first->entry->name, what, sizeof what);
  waiter callers = engine_begin_blocking(engine, what);
  fenv_t mode = float_mode_reset();
  double started_at = now_seconds();
  status = run_batch(self, first);
  double ended_at = now_seconds();
  engine->op_history.communication_seconds += ended_at - started_at;
  float_mode_restore(&mode);
  *this_thread() = callers;
  if (comm_is_broken(self->comm)) return comm_repeat_fault(self->comm);
  finish_batch(self, status, started_at, ended_at);
  return HALAY_OK;
}
