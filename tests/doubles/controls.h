/* How a test inspects the doubles of CUDA and NCCL, and injects faults into them.
 *
 * The emulated GPU runs queued work only when something needs its result, and it reports races
 * between streams. When a program misuses CUDA or NCCL, the doubles print "double: " with the
 * reason, and abort.
 *
 * Environment variables describe the emulated machine: DOUBLE_GPUS (16 by default), DOUBLE_HOST (a
 * letter), DOUBLE_DRIVER_VERSION (0 for no driver), DOUBLE_NCCL_VERSION, DOUBLE_COMPUTE_MAJOR (8 by
 * default) and DOUBLE_NO_KEYS (as if the CPU had no protection keys). CUDA_VISIBLE_DEVICES and
 * NCCL_COMM_BLOCKING have their usual meanings. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct double_counters {
  size_t launches;
  size_t bytes, wide_bytes;   /* kernels' loads and stores: all, and the 128-bit ones */
  size_t host_waits;          /* how often the host waited for or queried unfinished work */
  size_t allocations;         /* only those that may synchronize, NCCL's own included */
  size_t summed_16_bit_bytes; /* bytes that NCCL was asked to sum in a 16-bit type */
  size_t calls_across_hosts;  /* NCCL groups on a communicator that spans hosts */
  size_t downloaded_bytes, events_created;
  size_t races;
  unsigned gpus_with_context; /* one bit for each GPU */
  size_t live_handles;        /* allocations, streams, events and communicators */
} double_counters;

typedef enum network_state { NETWORK_WORKS, NETWORK_STALLS, NETWORK_FAILS } network_state;

typedef struct double_faults {
  size_t calls_until_error; /* the nth call from now raises a sticky illegal address */
  size_t allocations_until_full;
  size_t waits_until_dropped; /* the nth cudaStreamWaitEvent from now does nothing */
  bool only_counts_races;
  bool abort_blocks, watchdog_blocks; /* ncclCommAbort, or a watchdog's CUDA call, never returns */
  network_state network;
} double_faults;

extern double_counters counters;
extern double_faults faults;

/* Returns a number that identifies a visible GPU among the GPUs of all hosts. */
int gpu_identity(int visible);

/* ---- The trace: which work was queued, and which earlier work it waits for. */

void trace_start(void);
/* Queues empty work, as a marker in the trace. The name is not copied. */
void trace_mark(const char *name, cudaStream_t stream);
/* Every kernel is named "kernel". Other work has the name of the call that queued it. */
int trace_count(const char *name);
/* Whether the nth work named `later` waits for the mth work named `earlier`. Both count from 0. */
bool trace_waits_for(const char *later, int nth, const char *earlier, int mth);
