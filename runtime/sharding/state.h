/* Optimizer state as whole tensors, whatever the sharding.
 *
 * A rank that writes state may hold only part of it, so what it writes waits in written_state until
 * a collective call has shown that all ranks wrote the same, or has broadcast it. */
#pragma once

#include "collectives/comm/mismatch_details.h"
#include "runtime/optimizer.h"

/* A run of a tensor's elements whose state lies together on this rank. */
typedef struct state_piece {
  size_t start, end; /* in the tensor */
  size_t stored;     /* in the section's state */
  size_t bucket;     /* the iteration goes on in this bucket, from next_shard */
  int next_shard;
} state_piece;

/* Iterates over a tensor's pieces. `piece` starts as zeros, and the result is false after the last.
 * With `only_to_save`, just one of the ranks that hold an element gets a piece with it. */
bool state_next_piece(const halay_param *param, bool only_to_save, state_piece *piece);

/* How many buckets a tensor with any elements lies in. */
size_t state_bucket_count(const halay_param *param);
/* The piece that the rank `holder` holds in the nth of those buckets. It may be empty, and `stored`
 * is valid only for this rank's own. */
state_piece state_piece_in_bucket(const halay_param *param, size_t nth, int holder);

/* Brings the master weights in line with weights that the program has written. */
halay_status state_refresh_masters(halay_optimizer *optimizer);

/* Copies from a whole slot the part that this rank holds. */
halay_status state_install(const halay_param *param, size_t slot, const float *values);

/* Collective. Reads a whole slot from its holders. */
halay_status state_gather(const halay_param *param, size_t slot, float *values);

void state_describe_written(const halay_param *param, mismatch_details *out);
/* Installs the written state, once the ranks are known to have written the same. */
halay_status state_accept_written(halay_param *param);
void state_drop_written(halay_param *param, size_t slot);
/* Says that the program has written every tensor since the last replica check, or none. */
void state_mark_all(halay_optimizer *optimizer, bool is_written);
