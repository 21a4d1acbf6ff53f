#include "collectives/engine/op_table.h"

#include "core/util.h"

#include <stdlib.h>
#include <string.h>

/* Programs that never use a name twice would otherwise fill the memory. */
enum { MAX_IDLE_ENTRIES = 1 << 16 };

/* A message is a head, then runs, then records. */
typedef struct head {
  uint64_t bytes;
  uint32_t presence, run_count;
  last_seen_op latest;
} head;

typedef struct run {
  uint32_t first, count;
} run;

/* The specs follow, then the name, padded to 8 bytes. */
typedef struct record {
  uint64_t count;
} record;

static size_t bitmap_bytes(const op_table *self) {
  return divide_up((size_t)comm_topology_of(self->comm)->size, 8);
}

halay_status op_table_init(op_table *self, communicator *comm, const int *members) {
  *self = (op_table){.comm = comm,
                     .members = members,
                     .presences = calloc((size_t)comm_topology_of(comm)->size, 1)};
  return self->presences ? HALAY_OK : OUT_OF_MEMORY("a process set");
}

static void free_entry(void *item) {
  op_table_entry *name = item;
  free(name->agreed.specs);
  free(name->odd.specs);
  free(name);
}

void op_table_free(op_table *self) {
  list_clear(&self->by_number, free_entry);
  list_clear(&self->open, NULL);
  list_clear(&self->ready, NULL);
  free(self->by_name.chains);
  free(self->presences);
}

void op_table_close_entry(const op_table *self, op_table_entry *done) {
  memset(done->has_submitted, 0, bitmap_bytes(self));
  done->submitters = 0;
  done->mine = NULL;
  done->odd.count = 0;
}

static void forget_idle_entries(op_table *self) {
  size_t kept = 0;
  for (size_t i = 0; i < self->by_number.count; i++) {
    op_table_entry *name = self->by_number.items[i];
    if (name->submitters > 0) {
      name->number = (uint32_t)kept;
      self->by_number.items[kept++] = name;
      continue;
    }
    name_table_remove(&self->by_name, &name->key);
    free_entry(name);
  }
  self->by_number.count = kept;
}

static bool is_same(const version *known, const op_spec *specs, size_t count) {
  /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): a spec has no padding and no NaN */
  return known->count == count && memcmp(known->specs, specs, count * sizeof *specs) == 0;
}

/* ---- Writing. */

static halay_status write_number(buffer *message, uint32_t number) {
  head *top = (head *)message->data;
  run *last = top->run_count > 0 ? (run *)(top + 1) + top->run_count - 1 : NULL;
  if (last && last->first + last->count == number) {
    last->count++;
    return HALAY_OK;
  }
  top->run_count++;
  return buffer_append(message, &(run){number, 1}, sizeof(run));
}

static halay_status write_record(buffer *message, const halay_handle *handle) {
  size_t name_bytes = strlen(handle->key.name);
  TRY(buffer_append(message, &(record){handle->count}, sizeof(record)));
  TRY(buffer_append(message, handle->specs, handle->count * sizeof(op_spec)));
  TRY(buffer_append(message, handle->key.name, name_bytes));
  return buffer_append(message, &(uint64_t){0}, 8 - name_bytes % 8);
}

halay_status op_table_announce(op_table *self, handle_queue *news, presence own,
                               const last_seen_op *latest, buffer *message) {
  if (self->by_number.count - self->open.count > MAX_IDLE_ENTRIES) forget_idle_entries(self);
  message->bytes = 0;
  TRY(buffer_append(message, &(head){.presence = own, .latest = *latest}, sizeof(head)));
  bool has_records = false;
  for (halay_handle *handle = NULL; (handle = queue_pop(news));) {
    op_table_entry *known = (op_table_entry *)name_table_find(&self->by_name, &handle->key);
    if (known && is_same(&known->agreed, handle->specs, handle->count)) {
      handle->entry = known;
      known->mine = handle;
      TRY(write_number(message, known->number));
    } else {
      queue_push(&self->announced, handle);
      has_records = true;
    }
  }
  for (halay_handle *handle = self->announced.first; has_records && handle; handle = handle->next)
    TRY(write_record(message, handle));
  return HALAY_OK;
}

/* ---- Reading. */

static halay_status note_submission(op_table *self, op_table_entry *name, int rank) {
  name->has_submitted[rank / 8] |= (uint8_t)(1 << rank % 8);
  if (name->submitters++ > 0) return HALAY_OK;
  name->agreed.rank = rank;
  return list_append(&self->open, name);
}

static halay_status keep_version(version *kept, const op_spec *specs, size_t count, int rank) {
  op_spec *copy = realloc(kept->specs, count * sizeof *copy);
  if (!copy) return OUT_OF_MEMORY("an operation's name");
  *kept = (version){memcpy(copy, specs, count * sizeof *copy), count, rank};
  return HALAY_OK;
}

static halay_status find_or_add(op_table *self, const char *text, op_table_entry **found) {
  named key = name_key(text);
  *found = (op_table_entry *)name_table_find(&self->by_name, &key);
  if (*found) return HALAY_OK;
  TRY(list_reserve(&self->by_number));
  op_table_entry *made = *found = calloc(1, sizeof *made + bitmap_bytes(self) + strlen(text) + 1);
  if (!made) return OUT_OF_MEMORY("an operation's name");
  made->key = key;
  made->key.name = memcpy(made->has_submitted + bitmap_bytes(self), text, strlen(text) + 1);
  made->number = (uint32_t)self->by_number.count;
  TRY(list_append(&self->by_number, made));
  return name_table_insert(&self->by_name, &made->key);
}

static halay_status read_runs(op_table *self, const head *top, int rank) {
  const run *runs = (const run *)(top + 1);
  for (const run *one = runs; one < runs + top->run_count; one++)
    for (uint32_t i = 0; i < one->count; i++)
      TRY(note_submission(self, self->by_number.items[one->first + i], rank));
  return HALAY_OK;
}

static halay_status read_records(op_table *self, const head *top, int rank) {
  const char *at = (const char *)(top + 1) + top->run_count * sizeof(run);
  while (at < (const char *)top + top->bytes) {
    size_t count = ((const record *)at)->count;
    const op_spec *specs = (const op_spec *)(at + sizeof(record));
    const char *text = (const char *)(specs + count);
    at = text + round_up(strlen(text) + 1, 8);
    op_table_entry *name = NULL;
    TRY(find_or_add(self, text, &name));
    if (name->submitters == 0)
      TRY(keep_version(&name->agreed, specs, count, rank));
    else if (name->odd.count == 0 && !is_same(&name->agreed, specs, count))
      TRY(keep_version(&name->odd, specs, count, rank));
    TRY(note_submission(self, name, rank));
    if (rank != comm_topology_of(self->comm)->rank) continue;
    name->mine = queue_pop(&self->announced);
    name->mine->entry = name;
  }
  return HALAY_OK;
}

static void read_presence(op_table *self, const head *top, int rank) {
  if (top->presence == JOINED && self->presences[rank] != JOINED) self->last_to_join = rank;
  self->presences[rank] = (uint8_t)top->presence;
  self->joined += top->presence == JOINED;
  self->left += top->presence == LEFT;
  *comm_last_seen_op(self->comm, rank) = top->latest;
}

static void drop(const op_table *self, op_table_entry *name, halay_status status,
                 handle_queue *ended) {
  if (name->mine) handle_note_failure(name->mine, status);
  if (name->mine) queue_push(ended, name->mine);
  op_table_close_entry(self, name);
}

/* A turn comes last, after all that the ranks asked for before it. Tasks that some have not asked
 * for by then, or by the time a rank leaves, are dropped, so that a call finds every rank equally
 * far along. */
static halay_status sort_out(op_table *self, handle_queue *ended) {
  op_table_entry *turn = NULL;
  size_t kept = 0;
  for (size_t i = 0; i < self->open.count; i++) {
    op_table_entry *name = self->open.items[i];
    bool is_ready = false;
    halay_status verdict = op_match(self, name, &is_ready);
    if (verdict != HALAY_OK)
      drop(self, name, verdict, ended);
    else if (!is_ready)
      self->open.items[kept++] = name;
    else if (kind_of(name) == OP_EXCLUSIVE_CALL)
      turn = name;
    else
      TRY(list_append(&self->ready, name));
  }
  self->open.count = kept;
  if (!turn && self->left == 0) return HALAY_OK;
  kept = 0;
  for (size_t i = 0; i < self->open.count; i++)
    if (kind_of(self->open.items[i]) == OP_TASK)
      drop(self, self->open.items[i], HALAY_OK, ended);
    else
      self->open.items[kept++] = self->open.items[i];
  self->open.count = kept;
  return turn ? list_append(&self->ready, turn) : HALAY_OK;
}

/* Numbers come first, while each still stands for the specs that its sender saw. */
halay_status op_table_apply(op_table *self, mailbox *mail, handle_queue *ended) {
  int ranks = comm_topology_of(self->comm)->size;
  self->joined = self->left = 0;
  for (int rank = 0; rank < ranks; rank++) {
    const head *top = mailbox_message(mail, rank);
    read_presence(self, top, rank);
    TRY(read_runs(self, top, rank));
  }
  for (int rank = 0; rank < ranks; rank++)
    TRY(read_records(self, mailbox_message(mail, rank), rank));
  return sort_out(self, ended);
}
