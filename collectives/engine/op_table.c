#include "collectives/engine/op_table.h"

#include "core/util.h"

#include <stdlib.h>
#include <string.h>

/* Programs that never use a name twice would otherwise fill the memory. */
enum { MAX_IDLE_ENTRIES = 1 << 16 };

/* A message is a head, then runs, then records. */
typedef struct message_header {
  uint64_t bytes;
  uint32_t member_state, range_count;
  last_seen_op last_op;
} message_header;

typedef struct number_range {
  uint32_t first, count;
} number_range;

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
                     .member_states = calloc((size_t)comm_topology_of(comm)->size, 1)};
  return self->member_states ? HALAY_OK : OUT_OF_MEMORY("a process set");
}

static void free_entry(void *item) {
  op_table_entry *entry = item;
  free(entry->expected.specs);
  free(entry->conflicting.specs);
  free(entry);
}

void op_table_free(op_table *self) {
  list_clear(&self->by_number, free_entry);
  list_clear(&self->open, NULL);
  list_clear(&self->ready, NULL);
  free(self->by_name.chains);
  free(self->member_states);
}

void op_table_close_entry(const op_table *self, op_table_entry *done) {
  memset(done->has_submitted, 0, bitmap_bytes(self));
  done->submitters = 0;
  done->mine = NULL;
  done->conflicting.count = 0;
}

static void forget_idle_entries(op_table *self) {
  size_t kept = 0;
  for (size_t i = 0; i < self->by_number.count; i++) {
    op_table_entry *entry = self->by_number.items[i];
    if (entry->submitters > 0) {
      entry->number = (uint32_t)kept;
      self->by_number.items[kept++] = entry;
      continue;
    }
    name_table_remove(&self->by_name, &entry->key);
    free_entry(entry);
  }
  self->by_number.count = kept;
}

static bool is_same(const submission *known, const op_spec *specs, size_t count) {
  /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): a spec has no padding and no NaN */
  return known->count == count && memcmp(known->specs, specs, count * sizeof *specs) == 0;
}

/* ---- Writing. */

static halay_status write_number(buffer *message, uint32_t number) {
  message_header *header = (message_header *)message->data;
  number_range *last =
      header->range_count > 0 ? (number_range *)(header + 1) + header->range_count - 1 : NULL;
  if (last && last->first + last->count == number) {
    last->count++;
    return HALAY_OK;
  }
  header->range_count++;
  return buffer_append(message, &(number_range){number, 1}, sizeof(number_range));
}

static halay_status write_record(buffer *message, const halay_handle *handle) {
  size_t name_bytes = strlen(handle->key.name);
  TRY(buffer_append(message, &(record){handle->count}, sizeof(record)));
  TRY(buffer_append(message, handle->specs, handle->count * sizeof(op_spec)));
  TRY(buffer_append(message, handle->key.name, name_bytes));
  return buffer_append(message, &(uint64_t){0}, 8 - name_bytes % 8);
}

halay_status op_table_announce(op_table *self, handle_queue *unannounced, member_state own,
                               const last_seen_op *last_op, buffer *message) {
  if (self->by_number.count - self->open.count > MAX_IDLE_ENTRIES) forget_idle_entries(self);
  message->bytes = 0;
  TRY(buffer_append(message, &(message_header){.member_state = own, .last_op = *last_op},
                    sizeof(message_header)));
  bool has_records = false;
  for (halay_handle *handle = NULL; (handle = queue_pop(unannounced));) {
    op_table_entry *known = (op_table_entry *)name_table_find(&self->by_name, &handle->key);
    if (known && is_same(&known->expected, handle->specs, handle->count)) {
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

static halay_status note_submission(op_table *self, op_table_entry *entry, int rank) {
  entry->has_submitted[rank / 8] |= (uint8_t)(1 << rank % 8);
  if (entry->submitters++ > 0) return HALAY_OK;
  entry->expected.rank = rank;
  return list_append(&self->open, entry);
}

static halay_status keep_submission(submission *kept, const op_spec *specs, size_t count,
                                    int rank) {
  op_spec *copy = realloc(kept->specs, count * sizeof *copy);
  if (!copy) return OUT_OF_MEMORY("an operation's name");
  *kept = (submission){memcpy(copy, specs, count * sizeof *copy), count, rank};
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

static halay_status read_ranges(op_table *self, const message_header *header, int rank) {
  const number_range *ranges = (const number_range *)(header + 1);
  for (const number_range *one = ranges; one < ranges + header->range_count; one++)
    for (uint32_t i = 0; i < one->count; i++)
      TRY(note_submission(self, self->by_number.items[one->first + i], rank));
  return HALAY_OK;
}

static halay_status read_records(op_table *self, const message_header *header, int rank) {
  const char *at = (const char *)(header + 1) + header->range_count * sizeof(number_range);
  while (at < (const char *)header + header->bytes) {
    size_t count = ((const record *)at)->count;
    const op_spec *specs = (const op_spec *)(at + sizeof(record));
    const char *text = (const char *)(specs + count);
    at = text + round_up(strlen(text) + 1, 8);
    op_table_entry *entry = NULL;
    TRY(find_or_add(self, text, &entry));
    if (entry->submitters == 0)
      TRY(keep_submission(&entry->expected, specs, count, rank));
    else if (entry->conflicting.count == 0 && !is_same(&entry->expected, specs, count))
      TRY(keep_submission(&entry->conflicting, specs, count, rank));
    TRY(note_submission(self, entry, rank));
    if (rank != comm_topology_of(self->comm)->rank) continue;
    entry->mine = queue_pop(&self->announced);
    entry->mine->entry = entry;
  }
  return HALAY_OK;
}

static void read_member_state(op_table *self, const message_header *header, int rank) {
  if (header->member_state == MEMBER_JOINED && self->member_states[rank] != MEMBER_JOINED)
    self->last_to_join = rank;
  self->member_states[rank] = (uint8_t)header->member_state;
  self->joined += header->member_state == MEMBER_JOINED;
  self->left += header->member_state == MEMBER_LEFT;
  *comm_last_seen_op(self->comm, rank) = header->last_op;
}

static void drop(const op_table *self, op_table_entry *entry, halay_status status,
                 handle_queue *ended) {
  if (entry->mine) handle_note_failure(entry->mine, status);
  if (entry->mine) queue_push(ended, entry->mine);
  op_table_close_entry(self, entry);
}

/* A turn comes last, after all that the ranks asked for before it. Tasks that some have not asked
 * for by then, or by the time a rank leaves, are dropped, so that a call finds every rank equally
 * far along. */
static halay_status collect_ready(op_table *self, handle_queue *ended) {
  op_table_entry *exclusive_call = NULL;
  size_t kept = 0;
  for (size_t i = 0; i < self->open.count; i++) {
    op_table_entry *entry = self->open.items[i];
    bool is_ready = false;
    halay_status status = op_match(self, entry, &is_ready);
    if (status != HALAY_OK)
      drop(self, entry, status, ended);
    else if (!is_ready)
      self->open.items[kept++] = entry;
    else if (kind_of(entry) == OP_EXCLUSIVE_CALL)
      exclusive_call = entry;
    else
      TRY(list_append(&self->ready, entry));
  }
  self->open.count = kept;
  if (!exclusive_call && self->left == 0) return HALAY_OK;
  kept = 0;
  for (size_t i = 0; i < self->open.count; i++)
    if (kind_of(self->open.items[i]) == OP_TASK)
      drop(self, self->open.items[i], HALAY_OK, ended);
    else
      self->open.items[kept++] = self->open.items[i];
  self->open.count = kept;
  return exclusive_call ? list_append(&self->ready, exclusive_call) : HALAY_OK;
}

/* Numbers come first, while each still stands for the specs that its sender saw. */
halay_status op_table_apply(op_table *self, round_exchange *round, handle_queue *ended) {
  int ranks = comm_topology_of(self->comm)->size;
  self->joined = self->left = 0;
  for (int rank = 0; rank < ranks; rank++) {
    const message_header *header = round_message_of(round, rank);
    read_member_state(self, header, rank);
    TRY(read_ranges(self, header, rank));
  }
  for (int rank = 0; rank < ranks; rank++)
    TRY(read_records(self, round_message_of(round, rank), rank));
  return collect_ready(self, ended);
}
