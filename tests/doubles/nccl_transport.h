/* The ranks of NCCL's double exchange data through shared memory, one group of calls at a time.
 * Every rank must take part in every group, which is stricter than NCCL. */
#pragma once

#include "tests/doubles/internal.h"

#include <nccl.h>
#include <stdatomic.h>

enum { MAX_RANKS = MAX_GPUS, MAX_CALLS = 2 * MAX_RANKS };

typedef enum call_kind {
  BROADCAST,
  ALLGATHER,
  ALLREDUCE,
  REDUCE_SCATTER,
  SEND,
  RECEIVE,
  CALL_KINDS
} call_kind;
extern const char *const call_names[CALL_KINDS];

typedef struct call {
  call_kind kind;
  ncclDataType_t type;
  size_t bytes; /* the call's `count`, in bytes */
  int peer;     /* the root, in a broadcast */
  const char *from;
  char *to;
  size_t from_bytes, to_bytes;
  size_t send_offset;
} call;

typedef struct group {
  uint64_t number; /* from 1 */
  int count;
  call calls[MAX_CALLS];
} group;

typedef struct rank_state {
  _Atomic int gpu_plus_one;
  /* The numbers of the latest groups that the host has issued, and the GPU has begun and ended. */
  _Atomic uint64_t issued, begun, ended;
  _Atomic uint64_t aborted; /* the latest group that was queued when the rank aborted */
  group current;
} rank_state;

typedef struct shared_segment {
  rank_state rank_states[MAX_RANKS];
  char send_buffers[MAX_RANKS][256 << 20];
} shared_segment;

/* Returns 0 for a type that is not modelled. */
size_t nccl_type_bytes(ncclDataType_t type);

/* Runs as much of the group as the other ranks' progress allows. Returns whether it has ended. */
bool run_group_calls(shared_segment *shared, int rank, int ranks, const group *calls);
/* Leaves garbage wherever the group was to write a peer's data, as an aborted kernel may. */
void abort_group_calls(int rank, const group *calls);
