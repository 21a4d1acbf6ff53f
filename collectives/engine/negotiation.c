#include "collectives/engine/negotiation.h"

#include "collectives/engine/stalls/deadlock.h"

#include <math.h>

typedef struct timestamp_message {
  uint64_t bytes, timestamp;
} timestamp_message;

static void enter_phase(process_set *self, negotiation_phase next) {
  self->phase = next;
  self->phase_began = self->engine->clock.waited;
}

/* A member that has joined or left begins a round now and then, as a heartbeat. With relays, any
 * waiting member does, because another member's round may be held up at an idle relay. */
static bool wants_heartbeat(const process_set *self) {
  bool waits =
      self->member_state != MEMBER_ACTIVE || (self->outstanding > 0 && comm_is_relayed(self->comm));
  const timeouts *limits = &self->engine->settings->timeouts;
  return waits && self->engine->clock.waited - self->phase_began >
                      fmin(limits->warning_seconds, limits->timeout_seconds) / 4;
}

/* The engine's own call does not count. Otherwise ranks that have joined or left different process
 * sets would answer each other's heartbeats for ever. */
static bool has_operations(const op_engine *engine) {
  return engine->oldest && (engine->oldest != &engine->call || engine->oldest->newer);
}

static halay_status begin_round(process_set *self) {
  bool announces_block = self == self->engine->global_set && self->engine->must_announce_block;
  bool has_cause = self->unannounced.first || self->member_state != self->announced_state ||
                   announces_block || wants_heartbeat(self);
  if (announces_block) self->engine->must_announce_block = false;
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
  if (self->op_table.ready.count == 0 && self == self->engine->global_set)
    deadlock_check(self->engine);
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

static halay_status process_set_negotiate(process_set *self, bool *moved) {
  for (negotiation_phase before = PHASE_CLOSED; self->phase != before;) {
    before = self->phase;
    halay_status status = advance_phase(self);
    /* The other members would wait for this rank, so they must be told. */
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
  pthread_mutex_lock(&self->engine->lock);
  self->member_state = self->announced_state = MEMBER_ACTIVE;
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
  /* A round shows that the other ranks are at work, so this rank's wait for them starts afresh. */
  engine->call.admitted = engine->clock.waited;
  engine->call.warnings = 0;
  if (self->phase == PHASE_CLOSED)
    engine_finish(engine, &engine->call);
  else if (table->joined > 0 && table->joined + table->left == self->size)
    end_join(self);
}

halay_status engine_negotiate(op_engine *self, bool *moved) {
  for (process_set **link = &self->first_polled, *one = NULL; (one = *link);) {
    TRY(process_set_negotiate(one, moved));
    one->is_polled = !process_set_is_idle(one);
    if (one->is_polled)
      link = &one->next_polled;
    else
      *link = one->next_polled;
  }
  return HALAY_OK;
}

static void negotiate_while_waiting(void *argument) {
  bool moved = false;
  engine_negotiate(argument, &moved);
}

waiter engine_begin_blocking(op_engine *self, const char *what) {
  waiter callers = *this_thread();
  self->last_op.is_blocked = false;
  *this_thread() =
      (waiter){.call = what,
               .while_waiting = self->process_sets.count > 1 ? negotiate_while_waiting : NULL,
               .argument = self,
               .is_background = callers.is_background,
               .cancel_checked_at = callers.cancel_checked_at};
  return callers;
}

/* The number breaks a tie, because each rank has the polled process sets in an order of its own. */
static bool runs_before(const process_set *one, const process_set *other) {
  return one->timestamp != other->timestamp ? one->timestamp < other->timestamp
                                            : one->number < other->number;
}

process_set *engine_next_runnable(const op_engine *self) {
  process_set *next = NULL;
  for (process_set *one = self->first_polled; one; one = one->next_polled)
    if ((one->phase == PHASE_ORDERING || one->phase == PHASE_RUNNABLE) &&
        (!next || runs_before(one, next)))
      next = one;
  return next && next->phase == PHASE_RUNNABLE ? next : NULL;
}
