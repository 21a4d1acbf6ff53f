/* Stands in for mpirun while MPICH starts. MPICH asks its launcher for its peers' addresses in
 * PMI-1, a protocol of text lines on a socket. Each rank answers its own MPICH: it keeps the keys
 * that MPICH puts, and at each barrier shares them through the program's allgather. */
#pragma once

#include "collectives/mpi/start_waiter.h"
#include "core/containers/buffer.h"

#include <halay/context.h>

typedef struct pmi_server {
  const halay_options *options;
  start_waiter waiter;
  int server_fd, client_fd;
  uint64_t job_id;  /* the same on all ranks, and different in every job */
  uint64_t host_id; /* the same on the ranks that can share memory */
  bool has_one_host;
  /* Both hold the "put" requests as they came, each ending with a NUL. */
  buffer unshared_puts, shared_puts;
} pmi_server;

/* Collective. Across hosts this also starts the monitor (monitor.h). After a failure too, the
 * server must go to pmi_server_free. */
halay_status pmi_server_open(pmi_server *self, const halay_options *options, start_waiter waiter);
/* Answers a request if one comes within a millisecond, and otherwise calls `idle`. */
halay_status pmi_server_answer(pmi_server *self);
/* The socket stays open, because MPICH ends the process if it loses its launcher. */
void pmi_server_free(pmi_server *self);
