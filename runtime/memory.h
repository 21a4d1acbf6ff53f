/* Reaching an optimizer's memory from the host, whichever device it is on. */
#pragma once

#include "runtime/optimizer.h"

/* Copies run in the order of the optimizer's stream. The caller may reuse `host` on return. */
halay_status memory_write(const halay_optimizer *optimizer, void *to, const void *host,
                          size_t bytes);
halay_status memory_read(const halay_optimizer *optimizer, void *host, const void *from,
                         size_t bytes);
/* A failure breaks the context. */
uint64_t memory_hash(const halay_optimizer *optimizer, const void *memory, size_t bytes);

/* A public call makes this one before it writes to memory that the program named. Weights there are
 * awaited and marked as written. A gradient there that has been marked ready is an error. */
halay_status memory_prepare_to_overwrite(halay_optimizer *optimizer, const char *call,
                                         const void *memory, size_t bytes);
/* The host waits for one of the events of a device_view. */
halay_status memory_await_copy(const halay_optimizer *optimizer, event_handle copied);
/* The optimizer's stream waits for all the new weights of the latest step. */
halay_status memory_await_weights(halay_optimizer *optimizer);

/* CUDA's ABI fixes the value of cudaStreamPerThread. */
static inline bool stream_is_per_thread(const void *stream) { return (uintptr_t)stream == 2; }
