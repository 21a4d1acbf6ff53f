/* The engine's state for one process set: its communicator, its negotiation and its run queue. */
#pragma once

#include "collectives/engine/op_table.h"
#include "collectives/ops/resources.h"

/* negotiation.h describes these. A process set is closed once all its members have left. */
typedef enum negotiation_phase {
  PHASE_IDLE,
  PHASE_IN_ROUND,
  PHASE_ORDERING,
  PHASE_RUNNABLE,
  PHASE_CLOSED
} negotiation_phase;

struct halay_process_set {
  op_engine *engine;
  halay_context *context;
  uint32_t number; /* 0 for the global process set */
  int size, rank;
  communicator *comm; /* NULL if this rank is no member; the fields below are then unused */

  /* Guarded by the engine's `lock`. */
  halay_handle *pending; /* by name: the operations that are submitted and not yet complete */
  /* A nameless item that stays in `pending`. uthash frees a table that becomes empty, so each
   * blocking operation would otherwise allocate one. */
  halay_handle pending_anchor;
  member_state member_state; /* written under both locks, so either one allows reading it */

  /* Guarded by the engine's progress lock. */
  process_set *next_polled;
  bool is_polled;
  negotiation_phase phase;
  double phase_began, reported_at; /* on the engine's clock */
  member_state announced_state;
  handle_queue unannounced;
  size_t outstanding;
  uint64_t timestamp;
  round_exchange *round;
  op_table op_table;
  buffer run_queue; /* an item for each operation that the latest round made ready */
  size_t next_to_run;
  op_resources_by_device resources;
};

/* Local. Takes ownership of `comm`, unless that is the global communicator. */
halay_status process_set_create(op_engine *engine, communicator *comm, int size,
                                process_set **result);
/* Collective. `item` is a process set that is closed, or has had no round. */
void process_set_free(void *item);

/* Whether the engine can stop polling the process set. */
bool process_set_is_idle(const process_set *self);
