#include "collectives/engine/op_table.h"

#include "core/containers/hash.h"
#include "core/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Without this limit, a program that never uses a name twice would fill the memory. */
enum { MAX_IDLE_ENTRIES = 1 << 16 };

/* A message is a header, then ranges of known names' numbers, then records of the other names. */
typedef struct message_header {
  uint64_t bytes;
  uint32_t member_state, range_count;
  last_seen_op last_op;
} message_header;

typedef struct number_range {
  uint32_t first, count;
} number_range;

/* A record is followed by its specs, then by its name, padded to 8 bytes. */
typedef struct record {
  uint64_t count;
} record;

static int kind_of(const op_table_entry *entry) { return entry->expected.specs[0].kind; }

static size_t bitmap_bytes(const op_table *self) {
  return divide_up((size_t)self->comm->topology.size, 8);
}

halay_status op_table_init(op_table *self, communicator *comm) {
  *self = (op_table){.comm = comm, .member_states = calloc((size_t)comm->topology.size, 1)};
  return self->member_states ? HALAY_OK : OUT_OF_MEMORY("a process set");
}

static void free_entry(void *item) {
  op_table_entry *entry = item;
  free(entry->expected.specs);
  free(entry->conflicting.specs);
  free(entry);
}

void op_table_free(op_table *self) {
  HASH_CLEAR(hh, self->by_name);
  list_clear(&self->by_number, free_entry);
  list_clear(&self->open, NULL);
  list_clear(&self->ready, NULL);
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
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the table holds `entry` */
    HASH_DEL(self->by_name, entry);
    free_entry(entry);
  }
  self->by_number.count = kept;
}

static bool are_same_specs(const void *a, const void *b, size_t count) {
  return memcmp(a, b, count * sizeof(op_spec)) == 0;
}

static bool is_same(const submission *known, const op_spec *specs, size_t count) {
  return known->count == count && are_same_specs(known->specs, specs, count);
}

/* ---- Writing this rank's message. */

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
  TRY(buffer_append(message, &(record){handle->count}, sizeof(record)));
  TRY(buffer_append(message, handle->specs, handle->count * sizeof(op_spec)));
  TRY(buffer_append(message, handle->name, handle->name_length));
  return buffer_append(message, &(uint64_t){0}, 8 - handle->name_length % 8);
}

halay_status op_table_announce(op_table *self, handle_queue *unannounced, member_state own,
                               const last_seen_op *last_op, buffer *message) {
  if (self->by_number.count - self->open.count > MAX_IDLE_ENTRIES) forget_idle_entries(self);
  message->bytes = 0;
  TRY(buffer_append(message, &(message_header){.member_state = own, .last_op = *last_op},
                    sizeof(message_header)));
  for (halay_handle *handle = NULL; (handle = queue_pop(unannounced));) {
    op_table_entry *known = NULL;
    HASH_FIND_BYHASHVALUE(hh, self->by_name, handle->name, handle->name_length, handle->name_hash,
                          known);
    if (known && is_same(&known->expected, handle->specs, handle->count)) {
      handle->entry = known;
      known->mine = handle;
      TRY(write_number(message, known->number));
    } else {
      queue_push(&self->announced, handle);
    }
  }
  for (halay_handle *handle = self->announced.first; handle; handle = handle->next)
    TRY(write_record(message, handle));
  return HALAY_OK;
}

/* ---- Matching: whether a name can run, and why not if it never can. */

enum { SPEC_TEXT_BYTES = 640 };

static halay_status explain_difference(const op_table *self, const op_table_entry *entry) {
  const submission *sides[] = {&entry->expected, &entry->conflicting};
  if (sides[0]->rank > sides[1]->rank) {
    sides[0] = &entry->conflicting;
    sides[1] = &entry->expected;
  }
  bool is_other_count = sides[0]->count != sides[1]->count;
  size_t part = 0;
  while (!is_other_count && are_same_specs(&sides[0]->specs[part], &sides[1]->specs[part], 1))
    part++;
  char texts[2][SPEC_TEXT_BYTES];
  char within[64] = "";
  for (int side = 0; side < 2; side++)
    if (is_other_count)
      snprintf(texts[side], SPEC_TEXT_BYTES, "a group of %zu", sides[side]->count);
    else
      describe_spec(&sides[side]->specs[part], self->comm, texts[side], SPEC_TEXT_BYTES);
  if (!is_other_count && sides[0]->count > 1)
    snprintf(within, sizeof within, ", operation %zu of the group", part);
  return FAIL(HALAY_ERROR_MISMATCH, "'%s'%s: rank %d has %s, but rank %d has %s", entry->name,
              within, comm_global_rank(self->comm, sides[0]->rank), texts[0],
              comm_global_rank(self->comm, sides[1]->rank), texts[1]);
}

/* A joined rank gives zeros, which would spoil a minimum, a maximum, a product or moved data. */
static bool can_do_without_joined(const op_table_entry *entry) {
  for (const op_spec *spec = entry->expected.specs;
       spec < entry->expected.specs + entry->expected.count; spec++)
    if (spec->kind != HALAY_BARRIER &&
        (spec->kind != HALAY_ALLREDUCE || spec->reduction > HALAY_AVERAGE))
      return false;
  return true;
}

static halay_status explain_inactive_member(const op_table *self, const op_table_entry *entry,
                                            int rank) {
  char what[ERROR_TEXT_BYTES / 2];
  describe_operation(kind_of(entry), entry->name, what, sizeof what);
  if (self->member_states[rank] == MEMBER_LEFT)
    return FAIL(HALAY_ERROR_MISMATCH, "%s needs rank %d, which has left: it is in halay_shutdown%s",
                what, comm_global_rank(self->comm, rank),
                comm_is_global(self->comm) ? "" : " or halay_process_set_remove");
  return FAIL(HALAY_ERROR_MISMATCH,
              "%s needs rank %d, which has joined, and so takes part only in sums, averages, "
              "barriers and steps",
              what, comm_global_rank(self->comm, rank));
}

/* Decides whether an open entry is ready, or fails if it can never be. A mismatch is reported only
 * once every rank has submitted the name, since a late rank would otherwise open the entry afresh
 * and wait for ever. */
static halay_status op_match(const op_table *self, const op_table_entry *entry, bool *is_ready) {
  int ranks = self->comm->topology.size;
  int inactive = 0;
  *is_ready = false;
  for (int rank = 0; rank < ranks && self->joined + self->left > 0 && kind_of(entry) != OP_TASK;
       rank++) {
    if (self->member_states[rank] == MEMBER_ACTIVE || has_submitted(entry, rank)) continue;
    inactive++;
    bool may_lack_it = kind_of(entry) == OP_EXCLUSIVE_CALL ||
                       (self->member_states[rank] == MEMBER_JOINED && can_do_without_joined(entry));
    if (!may_lack_it) return explain_inactive_member(self, entry, rank);
  }
  if (entry->submitters + inactive < ranks) return HALAY_OK;
  *is_ready = entry->conflicting.count == 0;
  return *is_ready ? HALAY_OK : explain_difference(self, entry);
}

bool op_table_holds_up(const op_table *self, const char *name, const halay_handle *handle) {
  const op_table_entry *wanted = NULL;
  const op_table_entry *own = NULL;
  for (size_t i = 0; i < self->open.count; i++) {
    const op_table_entry *entry = self->open.items[i];
    if (entry->mine == handle) own = entry;
    if (!entry->mine && strcmp(entry->name, name) == 0) wanted = entry;
  }
  for (int rank = 0; wanted && own && rank < self->comm->topology.size; rank++)
    if (has_submitted(wanted, rank) && !has_submitted(own, rank)) return true;
  return false;
}

/* ---- Reading a round's messages. */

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

static halay_status find_or_add(op_table *self, const char *name, op_table_entry **found) {
  unsigned length = (unsigned)strlen(name);
  unsigned hash = (unsigned)hash_bytes(name, length, 0); /* as in handle_set_name */
  HASH_FIND_BYHASHVALUE(hh, self->by_name, name, length, hash, *found);
  if (*found) return HALAY_OK;
  TRY(list_reserve(&self->by_number));
  op_table_entry *made = *found = calloc(1, sizeof *made + bitmap_bytes(self) + length + 1);
  if (!made) return OUT_OF_MEMORY("an operation's name");
  made->name = memcpy(made->has_submitted + bitmap_bytes(self), name, length + 1);
  made->number = (uint32_t)self->by_number.count;
  TRY(list_append(&self->by_number, made));
  HASH_ADD_KEYPTR_BYHASHVALUE(hh, self->by_name, made->name, length, hash, made);
  return made->hh.tbl ? HALAY_OK : OUT_OF_MEMORY("an operation's name");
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
    if (rank != self->comm->topology.rank) continue;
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
  if (entry->mine) {
    handle_note_failure(entry->mine, status);
    entry->mine->is_abandoned = self->left > 0 && entry->conflicting.count == 0;
    queue_push(ended, entry->mine);
  }
  op_table_close_entry(self, entry);
}

/* An exclusive call runs last, after everything that the ranks submitted before it. When such a
 * call is ready or a rank has left, the tasks that only some ranks have submitted are dropped, so
 * that the call finds every rank equally far along. */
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

/* Numbers are read first, because a record may change the specs that a number stands for. */
halay_status op_table_apply(op_table *self, round_exchange *round, handle_queue *ended) {
  int ranks = self->comm->topology.size;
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
