/* Reaching an optimizer's memory from the host, whichever device it is on. */
#ifndef HALAY_RUNTIME_MEMORY_H
#define HALAY_RUNTIME_MEMORY_H

#include "runtime/optimizer.h"

/* In the order of the optimizer's stream. The host's side is done with on return. */
halay_status memory_write(const halay_optimizer *optimizer, void *to, const void *host,
                          size_t bytes);
halay_status memory_read(const halay_optimizer *optimizer, void *host, const void *from,
                         size_t bytes);
/* A failure breaks the context. */
uint64_t memory_hash(const halay_optimizer *optimizer, const void *memory, size_t bytes);

/* False if the context is on a GPU, and this is not that GPU's memory. */
bool memory_is_on_device(const halay_context *context, const void *memory);

#endif
