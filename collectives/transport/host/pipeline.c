#include "collectives/transport/host/pipeline.h"

/* Transfers change state in order, so three counts tell the state of each. */
typedef struct slots {
  size_t opened, closed, done;
  bool is_exhausted;
  transfer transfers[MAX_IN_FLIGHT];
  host_transport *transports[MAX_IN_FLIGHT];
} slots;

static halay_status open_next(host_pipeline *self, slots *all) {
  int slot = (int)(all->opened % MAX_IN_FLIGHT);
  host_transport *transport = NULL;
  all->transfers[slot] = (transfer){.buffer_index = slot, .user = self};
  TRY(self->pack(self, &all->transfers[slot], &transport));
  all->is_exhausted = !transport;
  if (!transport) return HALAY_OK;
  all->transports[slot] = transport;
  all->opened++;
  return transport->open(transport, &all->transfers[slot]);
}

static halay_status reduce_and_close(host_pipeline *self, host_transport *transport,
                                     transfer *one) {
  self->pointers->source_count = self->pointers->destination_count = 0;
  transport->locate(transport, one, self->pointers);
  TRY(self->reduce(self, one));
  one->closed = true;
  return transport->close(transport, one);
}

/* Makes one change of state, or sets `pending` to the rank that is awaited. */
static halay_status advance(host_pipeline *self, slots *all, int *pending) {
  bool can_open = !all->is_exhausted && all->opened - all->done < MAX_IN_FLIGHT;
  if (can_open && self->opens_first) return open_next(self, all);
  if (all->done < all->closed) {
    size_t slot = all->done % MAX_IN_FLIGHT;
    TRY(all->transports[slot]->test(all->transports[slot], &all->transfers[slot], pending));
    all->done += *pending < 0;
    if (*pending < 0) return self->unpack(self, &all->transfers[slot]);
  }
  if (all->closed < all->opened) {
    size_t slot = all->closed % MAX_IN_FLIGHT;
    TRY(all->transports[slot]->test(all->transports[slot], &all->transfers[slot], pending));
    all->closed += *pending < 0;
    if (*pending < 0) return reduce_and_close(self, all->transports[slot], &all->transfers[slot]);
  }
  if (!can_open) return HALAY_OK;
  *pending = -1;
  return open_next(self, all);
}

halay_status host_pipeline_run(host_pipeline *self) {
  slots all = {0};
  for (wait_clock clock = {0}; !all.is_exhausted || all.done < all.opened;) {
    int pending = -1;
    TRY(advance(self, &all, &pending));
    if (pending < 0)
      clock = (wait_clock){0};
    else
      TRY(comm_idle(self->comm, &clock, pending));
  }
  return HALAY_OK;
}
