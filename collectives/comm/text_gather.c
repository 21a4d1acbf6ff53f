#include "collectives/comm/text_gather.h"

#include "collectives/comm/exchange.h"

#include <stdlib.h>
#include <string.h>

/* MPI promises tags up to 32,767. */
enum { CHANNELS = 32767 - TAG_FIRST_TEXT_GATHER };

struct text_gather {
  communicator *comm;
  int tag;
  mpi_request request;
  int posted; /* on rank 0, the receives posted, in rank order; elsewhere 1 once the send is */
  const char *texts[]; /* on rank 0, one for each rank; the gather owns all but the first */
};

halay_status text_gather_create(communicator *comm, uint32_t channel, text_gather **result) {
  text_gather *made = *result =
      calloc(1, sizeof *made + (size_t)comm->topology.size * sizeof(char *));
  if (!made) return OUT_OF_MEMORY("gathering messages");
  made->comm = comm;
  made->tag = TAG_FIRST_TEXT_GATHER + (int)(channel % CHANNELS);
  return HALAY_OK;
}

static halay_status post_send(text_gather *self) {
  TRY_MPI(self->comm, mpi_post_send(self->comm->mpi, self->texts[0], strlen(self->texts[0]) + 1, 0,
                                    self->tag, &self->request));
  self->posted++;
  return HALAY_OK;
}

/* Posts nothing until the next rank's message has arrived, since only that tells the length. */
static halay_status post_receive(text_gather *self) {
  int sender = self->posted + 1;
  size_t bytes = 0;
  TRY_MPI(self->comm, mpi_probe_length(self->comm->mpi, sender, self->tag, &bytes));
  if (bytes == 0) return HALAY_OK;
  char *text = malloc(bytes);
  if (!text) return comm_break_all(self->comm, OUT_OF_MEMORY("gathering messages"));
  self->texts[++self->posted] = text;
  TRY_MPI(self->comm,
          mpi_post_receive(self->comm->mpi, text, bytes, sender, self->tag, &self->request));
  return HALAY_OK;
}

halay_status text_gather_advance(text_gather *self, const char *own, bool *is_done) {
  const comm_topology *topology = &self->comm->topology;
  self->texts[0] = own;
  for (int before = -1; before != self->posted;) {
    bool is_idle = false;
    before = self->posted;
    TRY_MPI(self->comm, mpi_poll(&self->request, &is_idle));
    *is_done = is_idle && self->posted == (topology->rank == 0 ? topology->size - 1 : 1);
    if (is_idle && !*is_done) TRY(topology->rank == 0 ? post_receive(self) : post_send(self));
  }
  return HALAY_OK;
}

const char *text_gather_from(const text_gather *self, int rank) { return self->texts[rank]; }

void text_gather_free(text_gather *self) {
  if (!self) return;
  for (int rank = 1; rank < self->comm->topology.size; rank++)
    comm_free_buffer(self->comm, (char *)self->texts[rank]);
  comm_free_buffer(self->comm, self);
}
