#include "collectives/transport/host/pipeline.h"

/* Transfers change state in order, so three counts tell the state of each. */
typedef struct in_flight {
  size_t opened, closed, done;
  bool is_exhausted;
  transfer transfers[MAX_IN_FLIGHT];
  host_transport *transports[MAX_IN_FLIGHT];
} in_flight;

static halay_status open_next(host_pipeline *self, in_flight *all) {
  int index = (int)(all->opened % MAX_IN_FLIGHT);
  host_transport *transport = NULL;
  all->transfers[index] = (transfer){.buffer_index = index, .user = self};
  TRY(self->pack(self, &all->transfers[index], &transport));
  all->is_exhausted = !transport;
  if (!transport) return HALAY_OK;
  all->transports[index] = transport;
  all->opened++;
  return transport->open(transport, &all->transfers[index]);
}

static halay_status compute_and_close(host_pipeline *self, host_transport *transport,
                                      transfer *one) {
  self->pointers->source_count = self->pointers->destination_count = 0;
  transport->locate(transport, one, self->pointers);
  TRY(self->compute(self, one));
  one->closed = true;
  return transport->close(transport, one);
}

/* Makes one change of state, or sets `pending` to the rank that is awaited. */
static halay_status advance(host_pipeline *self, in_flight *all, int *pending) {
  bool can_open = !all->is_exhausted && all->opened - all->done < MAX_IN_FLIGHT;
  if (can_open && self->opens_first) return open_next(self, all);
  if (all->done < all->closed) {
    size_t index = all->done % MAX_IN_FLIGHT;
    TRY(all->transports[index]->test(all->transports[index], &all->transfers[index], pending));
    all->done += *pending < 0;
    if (*pending < 0) return self->unpack(self, &all->transfers[index]);
  }
  if (all->closed < all->opened) {
    size_t index = all->closed % MAX_IN_FLIGHT;
    TRY(all->transports[index]->test(all->transports[index], &all->transfers[index], pending));
    all->closed += *pending < 0;
    if (*pending < 0)
      return compute_and_close(self, all->transports[index], &all->transfers[index]);
  }
  if (!can_open) return HALAY_OK;
  *pending = -1;
  return open_next(self, all);
}

halay_status host_pipeline_run(host_pipeline *self) {
  in_flight all = {0};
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
