/* A request to stop, from the program or from a signal, which the next step gives to all ranks. */
#pragma once

#include <stdbool.h>

typedef struct stop_request {
  bool is_requested; /* on this rank, since the latest step */
  bool is_agreed;    /* by all ranks; halay_should_stop returns it */
  bool listens_for_signal, has_had_signal;
  unsigned signals_seen;
} stop_request;

void stop_listen_for_signal(stop_request *self);
/* Whether this rank wants to stop. */
bool stop_poll(stop_request *self);

static inline void stop_set_requested(stop_request *self) { self->is_requested = true; }
static inline void stop_set_agreed(stop_request *self, bool is_agreed) {
  self->is_agreed = is_agreed;
}
