/* Running a team's ready names: allreduces that are alike together, and the rest one by one. */
#include "collectives/engine/engine.h"
#include "collectives/engine/process_set.h"
#include "collectives/ops/ops.h"
#include "core/device/dtype.h"
#include "core/os/float_mode.h"
#include "core/util.h"

typedef struct item {
  ledger_entry *name;
  size_t part;
  bool has_run;
} item;

static item *items_of(const team *self) { return (item *)self->agenda.data; }
static size_t item_count(const team *self) { return self->agenda.bytes / sizeof(item); }
static const op_spec *spec_of(const item *one) { return &one->name->agreed.specs[one->part]; }

/* NULL on a rank that has joined. */
static op_data *data_of(const item *one) {
  return one->name->mine ? &one->name->mine->data[one->part] : NULL;
}

static halay_status write_agenda(team *self) {
  for (size_t i = 0; i < self->ledger.ready.count; i++) {
    ledger_entry *name = self->ledger.ready.items[i];
    if (name->mine) name->mine->parts_left = name->agreed.count;
    for (size_t part = 0; part < name->agreed.count; part++)
      TRY(buffer_append(&self->agenda, &(item){name, part, false}, sizeof(item)));
  }
  return HALAY_OK;
}

static bool can_fuse(const op_spec *a, const op_spec *b) {
  return b->kind == HALAY_ALLREDUCE && a->dtype == b->dtype && a->reduction == b->reduction &&
         a->compression == b->compression && a->on_gpu == b->on_gpu && a->prescale == b->prescale &&
         a->postscale == b->postscale;
}

/* Fills the engine's batch with the next item and those that fuse with it. */
static halay_status choose_batch(team *self) {
  engine *owner = self->engine;
  item *first = items_of(self) + self->next_on_agenda;
  size_t end =
      spec_of(first)->kind == HALAY_ALLREDUCE ? item_count(self) : self->next_on_agenda + 1;
  size_t width = dtype_bytes((halay_dtype)spec_of(first)->dtype);
  size_t bytes = 0;
  owner->batch.count = owner->segments.bytes = 0;
  for (item *one = first; one < items_of(self) + end && bytes < owner->settings->fusion_bytes;
       one++) {
    size_t length = spec_length(spec_of(one));
    if (one != first && (one->has_run || !can_fuse(spec_of(first), spec_of(one)) ||
                         bytes + length * width > owner->settings->fusion_bytes))
      continue;
    const op_data *data = data_of(one);
    bytes += length * width;
    one->has_run = true;
    TRY(list_append(&owner->batch, one));
    TRY(buffer_append(&owner->segments,
                      &(segment){data ? data->input : NULL, data ? data->output : NULL, length},
                      sizeof(segment)));
  }
  return HALAY_OK;
}

static halay_status await_inputs(const engine *owner, const fabric *medium) {
  for (size_t i = 0; medium->link && i < owner->batch.count; i++) {
    const halay_handle *handle = ((item *)owner->batch.items[i])->name->mine;
    if (handle) TRY(handle->card->wait(handle->card, medium->stream, handle->event));
  }
  return HALAY_OK;
}

static halay_status mark_results(const engine *owner, const fabric *medium) {
  for (size_t i = 0; medium->link && i < owner->batch.count; i++) {
    const halay_handle *handle = ((item *)owner->batch.items[i])->name->mine;
    if (handle) TRY(handle->card->record(handle->card, handle->event, medium->stream));
  }
  return HALAY_OK;
}

static halay_status run_task(const team *self, const item *one) {
  const halay_handle *task = one->name->mine;
  const item *next = one + 1;
  bool has_sibling = next < items_of(self) + item_count(self) && spec_of(next)->kind == OP_TASK &&
                     next->name->mine->family == task->family;
  return task->task(task->user, !has_sibling);
}

static halay_status run_batch(team *self, const item *first) {
  engine *owner = self->engine;
  const op_spec *spec = spec_of(first);
  if (spec->kind == HALAY_BARRIER) return HALAY_OK;
  if (spec->kind == OP_TASK) return run_task(self, first);
  fabric *medium = NULL;
  /* A rank that has joined may have had no tensor on a GPU so far. */
  if (spec->on_gpu && engine_bind_gpu(owner, -1) != HALAY_OK)
    return set_break_all(self->set, HALAY_ERROR_DEVICE);
  TRY(fabrics_get(&self->fabrics, spec->on_gpu ? owner->gpu : NULL, &medium));
  TRY(await_inputs(owner, medium));
  halay_status status = spec->kind == HALAY_ALLREDUCE
                            ? run_allreduce(medium, spec, (const segment *)owner->segments.data,
                                            owner->batch.count, self->ledger.joined > 0)
                            : run_movement(medium, spec, data_of(first));
  /* The event is recorded after a failure too, since freeing an output must follow its allocation.
   */
  if (!set_is_broken(self->set)) TRY(mark_results(owner, medium));
  return status;
}

static void finish_batch(team *self, halay_status status, double started_at, double ended_at) {
  engine *owner = self->engine;
  const halay_handle *previous = NULL; /* the parts of a group are next to each other */
  for (size_t i = 0; i < owner->batch.count; i++) {
    halay_handle *handle = ((item *)owner->batch.items[i])->name->mine;
    if (!handle) continue;
    handle_note_failure(handle, status);
    if (handle != previous) engine_note_run(owner, handle, started_at, ended_at);
    previous = handle;
    if (--handle->parts_left == 0) engine_finish(owner, handle);
  }
  while (self->next_on_agenda < item_count(self) && items_of(self)[self->next_on_agenda].has_run)
    self->next_on_agenda++;
  if (self->next_on_agenda == item_count(self)) team_settle(self);
}

halay_status team_run_next(team *self) {
  engine *owner = self->engine;
  halay_status status = self->agenda.bytes == 0 ? write_agenda(self) : HALAY_OK;
  const item *first = items_of(self) + self->next_on_agenda;
  if (status == HALAY_OK && spec_of(first)->kind == OP_TURN) {
    owner->is_turn_granted = true;
    return HALAY_OK;
  }
  if (status == HALAY_OK) status = choose_batch(self);
  if (status != HALAY_OK) return set_break_all(self->set, HALAY_ERROR_TRANSPORT);

  char what[128];
  describe_operation(spec_of(first)->kind, first->name->key.name, what, sizeof what);
  waiter callers = engine_begin_blocking(owner, what);
  fenv_t mode = float_mode_reset();
  double started_at = now_seconds();
  status = run_batch(self, first);
  double ended_at = now_seconds();
  owner->journal.communication_seconds += ended_at - started_at;
  float_mode_restore(&mode);
  *this_thread() = callers;
  if (set_is_broken(self->set)) return set_repeat_fault(self->set);
  finish_batch(self, status, started_at, ended_at);
  return HALAY_OK;
}
