/* A fault or a missed deadline breaks a context's communicators, all together and for good. Later
 * collective calls then fail at once, with the first error. Any thread may call these functions. */
#ifndef HALAY_COLLECTIVES_COMM_FAULTS_H
#define HALAY_COLLECTIVES_COMM_FAULTS_H

#include "collectives/comm/communicator.h"

bool comm_is_broken(const communicator *comm);
/* Returns the error that broke the communicator, and makes its text the thread's error text. */
halay_status comm_repeat_fault(const communicator *comm);
/* Fails if the communicator is broken, MPI is finalized, or the fault hooks report a failure. */
halay_status comm_check(communicator *comm);
/* Frees memory that an exchange has used, unless a broken exchange may still be using it. */
void comm_free_buffer(const communicator *comm, void *memory);

/* Each of these breaks the communicator with an error whose text is set, and returns the first
 * fault. They differ in whom they tell: comm_break tells no other rank, and comm_break_all tells
 * all. */
halay_status comm_break(communicator *comm, halay_status status);
halay_status comm_break_all(communicator *comm, halay_status status);
/* Only ranks in a wait with no deadline act on this, so that each of the other ranks still reports
 * what it was waiting for itself. */
halay_status comm_break_at_deadline(communicator *comm, halay_status status);
/* As comm_break_all, but also tells the other ranks of an earlier fault that they have not heard
 * of. */
void comm_announce_fault(communicator *comm, halay_status status);

/* Breaks the communicator if another rank has reported a fault, or the fault hooks report one. */
halay_status comm_poll_faults(communicator *comm);
/* For a wait with no deadline: breaks the communicator if another rank has missed a deadline. */
halay_status comm_poll_missed_deadlines(communicator *comm);

/* Ties NCCL to the communicator, so that a fault in either one stops both. */
typedef struct fault_hooks {
  halay_status (*check)(void *self); /* must be quick; a failure breaks the communicator */
  void (*stop)(void *self,
               halay_status fault); /* called once it has broken, with the error text set */
  void *self;
} fault_hooks;

/* The hooks are not copied. NULL removes them. */
void comm_set_fault_hooks(communicator *comm, const fault_hooks *hooks);
/* `listener` is called once, when the communicator breaks. */
void comm_on_break(communicator *comm, void (*listener)(void *self), void *self);

#endif
