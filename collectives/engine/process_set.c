#include "collectives/engine/process_set.h"

#include "collectives/engine/engine.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct stamp_message {
  uint64_t bytes, stamp;
} stamp_message;

halay_status process_set_create(op_engine *engine, communicator *comm, int *members, int size,
                                process_set **result) {
  process_set *made = *result = calloc(1, sizeof *made);
  if (!made) {
    free(members);
    if (comm && comm != engine->comm) comm_destroy(comm);
    return OUT_OF_MEMORY("a process set");
  }
  *made = (process_set){.engine = engine,
                        .size = size,
                        .rank = comm ? comm_topology_of(comm)->rank : -1,
                        .members = members,
                        .comm = comm,
                        .phase = comm ? QUIET : CLOSED};
  if (!comm) return HALAY_OK;
  TRY(op_executors_init(&made->op_executors, comm, engine->settings));
  TRY(op_table_init(&made->op_table, comm, members));
  return mailbox_create(comm, &made->mail);
}

void process_set_free(void *item) {
  process_set *self = item;
  if (!self) return;
  op_executors_free(&self->op_executors);
  mailbox_destroy(self->mail);
  op_table_free(&self->op_table);
  if (self->comm && self->comm != self->engine->comm) comm_destroy(self->comm);
  free(self->agenda.data);
  free(self->pending.chains);
  free(self->members);
  free(self);
}

void process_set_activate(process_set *self) {
  if (self->is_active || self->phase == CLOSED) return;
  self->is_active = true;
  self->next_active = self->engine->first_active;
  self->engine->first_active = self;
}

/* The whole set is always polled, because ranks that stand by ask there for signs of life. */
bool process_set_is_idle(const process_set *self) {
  return self->phase == CLOSED || (self->phase == QUIET && self->outstanding == 0 &&
                                   self->presence == PRESENT && self != self->engine->global_set);
}

static void enter_phase(process_set *self, negotiation_phase next) {
  self->phase = next;
  self->phase_began = self->engine->clock.waited;
}

/* Through relays, word of a round may stop short of a member that waits. So that one begins it too.
 */
static bool wants_a_sign_of_life(const process_set *self) {
  bool waits = self->presence != PRESENT || (self->outstanding > 0 && comm_is_relayed(self->comm));
  const patience *limits = &self->engine->settings->patience;
  return waits && self->engine->clock.waited - self->phase_began >
                      fmin(limits->warning_seconds, limits->timeout_seconds) / 4;
}

/* A call alone does not count, or ranks that stand by in different sets would reassure each other.
 */
static bool has_operations(const op_engine *engine) {
  return engine->oldest && (engine->oldest != &engine->call || engine->oldest->newer);
}

static halay_status begin_round(process_set *self) {
  bool has_cause =
      self->news.first || self->presence != self->told_presence || wants_a_sign_of_life(self);
  if (!has_cause &&
      (self->outstanding > 0 || self->presence != PRESENT || has_operations(self->engine)))
    TRY(mailbox_peek(self->mail, &has_cause));
  if (!has_cause) return HALAY_OK;
  self->told_presence = self->presence;
  TRY(op_table_announce(&self->op_table, &self->news, self->presence, &self->engine->latest,
                        mailbox_draft(self->mail)));
  enter_phase(self, IN_ROUND);
  return mailbox_send(self->mail);
}

static halay_status propose_stamp(process_set *self) {
  self->stamp = ++self->engine->greatest_stamp;
  buffer *message = mailbox_draft(self->mail);
  message->bytes = 0;
  TRY(buffer_append(message, &(stamp_message){.stamp = self->stamp}, sizeof(stamp_message)));
  enter_phase(self, ORDERING);
  return mailbox_send(self->mail);
}

static void settle_stamp(process_set *self) {
  for (int rank = 0; rank < self->size; rank++) {
    uint64_t theirs = ((const stamp_message *)mailbox_message(self->mail, rank))->stamp;
    if (theirs > self->stamp) self->stamp = theirs;
  }
  if (self->stamp > self->engine->greatest_stamp) self->engine->greatest_stamp = self->stamp;
  enter_phase(self, DUE);
}

static halay_status end_round(process_set *self) {
  handle_queue ended = {0};
  TRY(op_table_apply(&self->op_table, self->mail, &ended));
  for (halay_handle *handle = NULL; (handle = queue_pop(&ended));)
    engine_finish(self->engine, handle);
  if (self->op_table.ready.count == 0)
    process_set_settle(self);
  else if (self->engine->process_sets.count > 1)
    return propose_stamp(self);
  else
    enter_phase(self, DUE);
  return HALAY_OK;
}

static halay_status take_a_step(process_set *self) {
  if (self->phase == QUIET) return begin_round(self);
  bool is_complete = false;
  if (self->phase == IN_ROUND || self->phase == ORDERING)
    TRY(mailbox_test(self->mail, &is_complete));
  if (!is_complete) return HALAY_OK;
  if (self->phase == IN_ROUND) return end_round(self);
  settle_stamp(self);
  return HALAY_OK;
}

halay_status process_set_negotiate(process_set *self, bool *moved) {
  for (negotiation_phase before = CLOSED; self->phase != before;) {
    before = self->phase;
    halay_status status = take_a_step(self);
    /* The others would wait for this rank. */
    if (status != HALAY_OK) return comm_break_all(self->comm, HALAY_ERROR_TRANSPORT);
    *moved |= self->phase != before;
  }
  return HALAY_OK;
}

static void end_join(process_set *self) {
  op_table *book = &self->op_table;
  int leaver = 0;
  while (book->left > 0 && book->presences[leaver] != LEFT) leaver++;
  for (int rank = 0; rank < self->size; rank++)
    if (book->presences[rank] == JOINED) book->presences[rank] = PRESENT;
  if (self->presence != JOINED) return;
  self->presence = self->told_presence = PRESENT;
  pthread_mutex_lock(&self->engine->lock);
  self->has_joined = false;
  pthread_mutex_unlock(&self->engine->lock);
  halay_handle *call = &self->engine->call;
  if (book->left > 0)
    handle_note_failure(call, FAIL(HALAY_ERROR_MISMATCH,
                                   "halay_join needs rank %d, which is in halay_shutdown", leaver));
  self->engine->last_to_join = book->last_to_join;
  engine_finish(self->engine, call);
}

void process_set_settle(process_set *self) {
  op_table *book = &self->op_table;
  op_engine *engine = self->engine;
  for (size_t i = 0; i < book->ready.count; i++) op_table_close_entry(book, book->ready.items[i]);
  book->ready.count = self->agenda.bytes = self->next_on_agenda = 0;
  enter_phase(self, book->left == self->size ? CLOSED : QUIET);
  if (engine->call.process_set != self || self->told_presence == PRESENT) return;
  /* A rank that stands by does not warn while the others get on with their work. */
  engine->call.admitted = engine->clock.waited;
  engine->call.warnings = 0;
  if (self->phase == CLOSED)
    engine_finish(engine, &engine->call);
  else if (book->joined > 0 && book->joined + book->left == self->size)
    end_join(self);
}
