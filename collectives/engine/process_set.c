#include "collectives/engine/process_set.h"

#include "collectives/engine/engine.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct timestamp_message {
  uint64_t bytes, timestamp;
} timestamp_message;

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
                        .phase = comm ? PHASE_IDLE : PHASE_CLOSED};
  if (!comm) return HALAY_OK;
  TRY(op_executors_init(&made->op_executors, comm, engine->settings));
  TRY(op_table_init(&made->op_table, comm, members));
  return round_create(comm, &made->round);
}

void process_set_free(void *item) {
  process_set *self = item;
  if (!self) return;
  op_executors_free(&self->op_executors);
  round_destroy(self->round);
  op_table_free(&self->op_table);
  if (self->comm && self->comm != self->engine->comm) comm_destroy(self->comm);
  free(self->run_queue.data);
  free(self->pending.chains);
  free(self->members);
  free(self);
}

void process_set_start_polling(process_set *self) {
  if (self->is_polled || self->phase == PHASE_CLOSED) return;
  self->is_polled = true;
  self->next_polled = self->engine->first_polled;
  self->engine->first_polled = self;
}

/* The whole set is always polled, because ranks that stand by ask there for signs of life. */
bool process_set_is_idle(const process_set *self) {
  return self->phase == PHASE_CLOSED ||
         (self->phase == PHASE_IDLE && self->outstanding == 0 &&
          self->member_state == MEMBER_ACTIVE && self != self->engine->global_set);
}

static void enter_phase(process_set *self, negotiation_phase next) {
  self->phase = next;
  self->phase_began = self->engine->clock.waited;
}

/* Through relays, word of a round may stop short of a member that waits. So that one begins it too.
 */
static bool wants_heartbeat(const process_set *self) {
  bool waits =
      self->member_state != MEMBER_ACTIVE || (self->outstanding > 0 && comm_is_relayed(self->comm));
  const timeouts *limits = &self->engine->settings->timeouts;
  return waits && self->engine->clock.waited - self->phase_began >
                      fmin(limits->warning_seconds, limits->timeout_seconds) / 4;
}

/* A call alone does not count, or ranks that stand by in different sets would reassure each other.
 */
static bool has_operations(const op_engine *engine) {
  return engine->oldest && (engine->oldest != &engine->call || engine->oldest->newer);
}

static halay_status begin_round(process_set *self) {
  bool has_cause = self->unannounced.first || self->member_state != self->announced_state ||
                   wants_heartbeat(self);
  if (!has_cause && (self->outstanding > 0 || self->member_state != MEMBER_ACTIVE ||
                     has_operations(self->engine)))
    TRY(round_peek(self->round, &has_cause));
  if (!has_cause) return HALAY_OK;
  self->announced_state = self->member_state;
  TRY(op_table_announce(&self->op_table, &self->unannounced, self->member_state,
                        &self->engine->last_op, round_own_message(self->round)));
  enter_phase(self, PHASE_IN_ROUND);
  return round_send(self->round);
}

static halay_status propose_timestamp(process_set *self) {
  self->timestamp = ++self->engine->greatest_timestamp;
  buffer *message = round_own_message(self->round);
  message->bytes = 0;
  TRY(buffer_append(message, &(timestamp_message){.timestamp = self->timestamp},
                    sizeof(timestamp_message)));
  enter_phase(self, PHASE_ORDERING);
  return round_send(self->round);
}

static void fix_timestamp(process_set *self) {
  for (int rank = 0; rank < self->size; rank++) {
    uint64_t theirs = ((const timestamp_message *)round_message_of(self->round, rank))->timestamp;
    if (theirs > self->timestamp) self->timestamp = theirs;
  }
  if (self->timestamp > self->engine->greatest_timestamp)
    self->engine->greatest_timestamp = self->timestamp;
  enter_phase(self, PHASE_RUNNABLE);
}

static halay_status apply_round(process_set *self) {
  handle_queue ended = {0};
  TRY(op_table_apply(&self->op_table, self->round, &ended));
  for (halay_handle *handle = NULL; (handle = queue_pop(&ended));)
    engine_finish(self->engine, handle);
  if (self->op_table.ready.count == 0)
    process_set_end_round(self);
  else if (self->engine->process_sets.count > 1)
    return propose_timestamp(self);
  else
    enter_phase(self, PHASE_RUNNABLE);
  return HALAY_OK;
}

static halay_status advance_phase(process_set *self) {
  if (self->phase == PHASE_IDLE) return begin_round(self);
  bool is_complete = false;
  if (self->phase == PHASE_IN_ROUND || self->phase == PHASE_ORDERING)
    TRY(round_test(self->round, &is_complete));
  if (!is_complete) return HALAY_OK;
  if (self->phase == PHASE_IN_ROUND) return apply_round(self);
  fix_timestamp(self);
  return HALAY_OK;
}

halay_status process_set_negotiate(process_set *self, bool *moved) {
  for (negotiation_phase before = PHASE_CLOSED; self->phase != before;) {
    before = self->phase;
    halay_status status = advance_phase(self);
    /* The others would wait for this rank. */
    if (status != HALAY_OK) return comm_break_all(self->comm, HALAY_ERROR_TRANSPORT);
    *moved |= self->phase != before;
  }
  return HALAY_OK;
}

static void end_join(process_set *self) {
  op_table *table = &self->op_table;
  int leaver = 0;
  while (table->left > 0 && table->member_states[leaver] != MEMBER_LEFT) leaver++;
  for (int rank = 0; rank < self->size; rank++)
    if (table->member_states[rank] == MEMBER_JOINED) table->member_states[rank] = MEMBER_ACTIVE;
  if (self->member_state != MEMBER_JOINED) return;
  self->member_state = self->announced_state = MEMBER_ACTIVE;
  pthread_mutex_lock(&self->engine->lock);
  self->has_joined = false;
  pthread_mutex_unlock(&self->engine->lock);
  halay_handle *call = &self->engine->call;
  if (table->left > 0)
    handle_note_failure(call, FAIL(HALAY_ERROR_MISMATCH,
                                   "halay_join needs rank %d, which is in halay_shutdown", leaver));
  self->engine->last_to_join = table->last_to_join;
  engine_finish(self->engine, call);
}

void process_set_end_round(process_set *self) {
  op_table *table = &self->op_table;
  op_engine *engine = self->engine;
  for (size_t i = 0; i < table->ready.count; i++)
    op_table_close_entry(table, table->ready.items[i]);
  table->ready.count = self->run_queue.bytes = self->next_to_run = 0;
  enter_phase(self, table->left == self->size ? PHASE_CLOSED : PHASE_IDLE);
  if (engine->call.process_set != self || self->announced_state == MEMBER_ACTIVE) return;
  /* A rank that stands by does not warn while the others get on with their work. */
  engine->call.admitted = engine->clock.waited;
  engine->call.warnings = 0;
  if (self->phase == PHASE_CLOSED)
    engine_finish(engine, &engine->call);
  else if (table->joined > 0 && table->joined + table->left == self->size)
    end_join(self);
}
