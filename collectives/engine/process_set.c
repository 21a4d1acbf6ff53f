#include "collectives/engine/process_set.h"

#include "collectives/engine/engine.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct stamp_message {
  uint64_t bytes, stamp;
} stamp_message;

halay_status team_create(engine *owner, process_set *set, int *members, int size, team **result) {
  team *made = *result = calloc(1, sizeof *made);
  if (!made) {
    free(members);
    if (set && set != owner->set) set_destroy(set);
    return OUT_OF_MEMORY("a process set");
  }
  *made = (team){.engine = owner,
                 .size = size,
                 .rank = set ? set_layout_of(set)->rank : -1,
                 .members = members,
                 .set = set,
                 .phase = set ? QUIET : CLOSED};
  if (!set) return HALAY_OK;
  TRY(fabrics_init(&made->fabrics, set, owner->settings));
  TRY(ledger_init(&made->ledger, set, members));
  return mailbox_create(set, &made->mail);
}

void team_free(void *item) {
  team *self = item;
  if (!self) return;
  fabrics_free(&self->fabrics);
  mailbox_destroy(self->mail);
  ledger_free(&self->ledger);
  if (self->set && self->set != self->engine->set) set_destroy(self->set);
  free(self->agenda.data);
  free(self->pending.chains);
  free(self->members);
  free(self);
}

void team_activate(team *self) {
  if (self->is_active || self->phase == CLOSED) return;
  self->is_active = true;
  self->next_active = self->engine->first_active;
  self->engine->first_active = self;
}

/* The whole set is always polled, because ranks that stand by ask there for signs of life. */
bool team_is_idle(const team *self) {
  return self->phase == CLOSED || (self->phase == QUIET && self->outstanding == 0 &&
                                   self->presence == PRESENT && self != self->engine->everyone);
}

static void enter_phase(team *self, team_phase next) {
  self->phase = next;
  self->phase_began = self->engine->clock.waited;
}

/* Through relays, word of a round may stop short of a member that waits. So that one begins it too.
 */
static bool wants_a_sign_of_life(const team *self) {
  bool waits = self->presence != PRESENT || (self->outstanding > 0 && set_is_relayed(self->set));
  const patience *limits = &self->engine->settings->patience;
  return waits && self->engine->clock.waited - self->phase_began >
                      fmin(limits->warning_seconds, limits->timeout_seconds) / 4;
}

/* A call alone does not count, or ranks that stand by in different sets would reassure each other.
 */
static bool has_operations(const engine *owner) {
  return owner->oldest && (owner->oldest != &owner->call || owner->oldest->newer);
}

static halay_status begin_round(team *self) {
  bool has_cause =
      self->news.first || self->presence != self->told_presence || wants_a_sign_of_life(self);
  if (!has_cause &&
      (self->outstanding > 0 || self->presence != PRESENT || has_operations(self->engine)))
    TRY(mailbox_peek(self->mail, &has_cause));
  if (!has_cause) return HALAY_OK;
  self->told_presence = self->presence;
  TRY(ledger_announce(&self->ledger, &self->news, self->presence, &self->engine->latest,
                      mailbox_draft(self->mail)));
  enter_phase(self, IN_ROUND);
  return mailbox_send(self->mail);
}

static halay_status propose_stamp(team *self) {
  self->stamp = ++self->engine->greatest_stamp;
  buffer *message = mailbox_draft(self->mail);
  message->bytes = 0;
  TRY(buffer_append(message, &(stamp_message){.stamp = self->stamp}, sizeof(stamp_message)));
  enter_phase(self, ORDERING);
  return mailbox_send(self->mail);
}

static void settle_stamp(team *self) {
  for (int rank = 0; rank < self->size; rank++) {
    uint64_t theirs = ((const stamp_message *)mailbox_message(self->mail, rank))->stamp;
    if (theirs > self->stamp) self->stamp = theirs;
  }
  if (self->stamp > self->engine->greatest_stamp) self->engine->greatest_stamp = self->stamp;
  enter_phase(self, DUE);
}

static halay_status end_round(team *self) {
  handle_queue ended = {0};
  TRY(ledger_apply(&self->ledger, self->mail, &ended));
  for (halay_handle *handle = NULL; (handle = queue_pop(&ended));)
    engine_finish(self->engine, handle);
  if (self->ledger.ready.count == 0)
    team_settle(self);
  else if (self->engine->teams.count > 1)
    return propose_stamp(self);
  else
    enter_phase(self, DUE);
  return HALAY_OK;
}

static halay_status take_a_step(team *self) {
  if (self->phase == QUIET) return begin_round(self);
  bool is_complete = false;
  if (self->phase == IN_ROUND || self->phase == ORDERING)
    TRY(mailbox_test(self->mail, &is_complete));
  if (!is_complete) return HALAY_OK;
  if (self->phase == IN_ROUND) return end_round(self);
  settle_stamp(self);
  return HALAY_OK;
}

halay_status team_negotiate(team *self, bool *moved) {
  for (team_phase before = CLOSED; self->phase != before;) {
    before = self->phase;
    halay_status status = take_a_step(self);
    /* The others would wait for this rank. */
    if (status != HALAY_OK) return set_break_all(self->set, HALAY_ERROR_TRANSPORT);
    *moved |= self->phase != before;
  }
  return HALAY_OK;
}

static void end_join(team *self) {
  ledger *book = &self->ledger;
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

void team_settle(team *self) {
  ledger *book = &self->ledger;
  engine *owner = self->engine;
  for (size_t i = 0; i < book->ready.count; i++) ledger_close_entry(book, book->ready.items[i]);
  book->ready.count = self->agenda.bytes = self->next_on_agenda = 0;
  enter_phase(self, book->left == self->size ? CLOSED : QUIET);
  if (owner->call.team != self || self->told_presence == PRESENT) return;
  /* A rank that stands by does not warn while the others get on with their work. */
  owner->call.admitted = owner->clock.waited;
  owner->call.warnings = 0;
  if (self->phase == CLOSED)
    engine_finish(owner, &owner->call);
  else if (book->joined > 0 && book->joined + book->left == self->size)
    end_join(self);
}
