/* Reduce-scatter, compute and allgather on the host, for a step's passes and for allreduce alike.
 * The data is cut into transfers. Up to MAX_IN_FLIGHT are under way at once, each in these states:
 *
 *   --pack, open--> reduce-scattering --compute, close--> allgathering --unpack--> done */
#pragma once

#include "collectives/transport/host/transport.h"

typedef struct host_pipeline host_pipeline;

/* A caller puts this first in a struct of its own, which the three functions cast `self` to. */
struct host_pipeline {
  communicator *comm;
  shard_pointers *pointers; /* has this rank's sources and destinations during `compute` */
  /* Opening as many transfers as possible first keeps the network busy. Otherwise the oldest
   * transfer goes first, which keeps fewer of them in the cache at once. */
  bool opens_first;

  /* Fills in the next transfer, whose buffer_index is set, and copies into staging what that needs.
   * Leaves `transport` NULL if no data is left. */
  halay_status (*pack)(host_pipeline *self, transfer *next, host_transport **transport);
  halay_status (*compute)(host_pipeline *self, const transfer *one);
  halay_status (*unpack)(host_pipeline *self, const transfer *one);
};

/* Collective. Returns once every transfer is done. */
halay_status host_pipeline_run(host_pipeline *self);
