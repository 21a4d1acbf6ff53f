/* Watches a GPU's NCCL communicators, and aborts them all after a fault.
 *
 * NCCL has no timeout, and after a network fault its kernels never end. The program may by then be
 * blocked in a CUDA call of its own, where Halay cannot poll, so a watching thread polls instead.
 * That thread's CUDA calls and aborts can block too. A timing thread, which makes no such call,
 * then ends the job. */
#pragma once

#include "collectives/transport/gpu/nccl_communicator.h"

typedef struct watchdog watchdog;

/* `comm` is the global communicator. Even after a failure, destroy the result. */
halay_status watchdog_create(const gpu_device *device, communicator *comm, watchdog **result);
void watchdog_destroy(watchdog *self);

/* The first watchdog_add starts both threads. */
halay_status watchdog_add(watchdog *self, nccl_communicator *nccl_comm);
void watchdog_remove(watchdog *self, nccl_communicator *nccl_comm);

/* Returns the first fault, with its text, if there has been one. */
halay_status watchdog_check(const watchdog *self);
/* Logs a fault whose text is set, and has the communicators aborted. Does not wait for that. */
void watchdog_abort(watchdog *self, halay_status fault);
/* Waits until the aborts have returned, if there has been a fault. */
void watchdog_await_abort(watchdog *self);

/* Queues a copy of the abort flag to the GPU. The flag is raised before any abort, so if it arrives
 * as 0, this rank did not cut short the NCCL calls that the stream has waited for. */
halay_status watchdog_copy_abort_flag(const watchdog *self, uint32_t *on_gpu, stream_handle stream);
