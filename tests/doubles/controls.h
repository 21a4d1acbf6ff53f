/* What a test can ask of the doubles of CUDA and NCCL, and do to them.
 *
 * Their GPU runs nothing until something needs the result, and it reports streams that race.
 * A broken rule prints "double: " and the rule, and aborts. Variables set up the machine:
 * DOUBLE_GPUS (16), DOUBLE_HOST (a letter), DOUBLE_DRIVER_VERSION (0 for none),
 * DOUBLE_NCCL_VERSION, DOUBLE_NO_KEYS (as if the processor had no protection keys), and the real
 * ones' CUDA_VISIBLE_DEVICES and NCCL_COMM_BLOCKING. */
#ifndef HALAY_TESTS_DOUBLES_CONTROLS_H
#define HALAY_TESTS_DOUBLES_CONTROLS_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct double_counters {
  size_t launches;
  size_t bytes, wide_bytes;   /* that kernels stream, and the part of it in 128-bit accesses */
  size_t host_waits;          /* times that the host asked after unfinished work */
  size_t allocations;         /* that may wait for the device, NCCL's own included */
  size_t summed_16_bit_bytes; /* the counts of NCCL's sums in such a type, as bytes */
  size_t downloaded_bytes, events_created;
  size_t races;
  unsigned gpus_with_context; /* a bit for each */
  size_t live_handles;        /* allocations, streams, events and communicators */
} double_counters;

typedef enum network_state { NETWORK_WORKS, NETWORK_STALLS, NETWORK_FAILS } network_state;

typedef struct double_faults {
  size_t calls_until_error; /* counts down, if set, to a sticky illegal address */
  size_t allocations_until_full;
  size_t waits_until_dropped; /* that cudaStreamWaitEvent does nothing */
  bool only_counts_races;
  bool abort_blocks, watchdog_blocks; /* ncclCommAbort, or a watchdog's CUDA call, never returns */
  network_state network;
} double_faults;

extern double_counters counters;
extern double_faults faults;

/* A visible GPU's number among those of all hosts. */
int gpu_identity(int visible);

/* ---- The record of what was queued, and of what waits for what. */

void trace_start(void);
/* Queues work that does nothing. The name is not copied. */
void trace_mark(const char *name, cudaStream_t stream);
/* Kernels are named "kernel", and the rest after their calls. */
int trace_count(const char *name);
/* Whether the nth work of one name, counting from 0, cannot start until the mth of another ends. */
bool trace_waits_for(const char *later, int nth, const char *earlier, int mth);

#endif
