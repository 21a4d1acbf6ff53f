#include "collectives/engine/process_set.h"

#include "collectives/comm/setup.h"

#include <stdlib.h>

halay_status process_set_create(op_engine *engine, communicator *comm, int size,
                                process_set **result) {
  process_set *made = *result = calloc(1, sizeof *made);
  if (!made) {
    if (comm && !comm_is_global(comm)) comm_destroy(comm);
    return OUT_OF_MEMORY("a process set");
  }
  *made = (process_set){.engine = engine,
                        .size = size,
                        .rank = comm ? comm->topology.rank : -1,
                        .comm = comm,
                        .phase = comm ? PHASE_IDLE : PHASE_CLOSED};
  if (!comm) return HALAY_OK;
  HASH_ADD_KEYPTR_BYHASHVALUE(hh, made->pending, "", 0, 0, &made->pending_anchor);
  if (!made->pending) return OUT_OF_MEMORY("a process set");
  TRY(transports_init(&made->resources.transports, comm));
  TRY(op_table_init(&made->op_table, comm));
  return round_create(comm, &made->round);
}

void process_set_free(void *item) {
  process_set *self = item;
  if (!self) return;
  op_resources_free(&self->resources);
  round_destroy(self->round);
  op_table_free(&self->op_table);
  if (self->comm && !comm_is_global(self->comm)) comm_destroy(self->comm);
  free(self->run_queue.data);
  HASH_CLEAR(hh, self->pending);
  free(self);
}

/* The global process set is always polled, because ranks that have joined or left send their
 * heartbeats there. */
bool process_set_is_idle(const process_set *self) {
  return self->phase == PHASE_CLOSED ||
         (self->phase == PHASE_IDLE && self->outstanding == 0 &&
          self->member_state == MEMBER_ACTIVE && !comm_is_global(self->comm));
}
