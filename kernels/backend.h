/* What runs kernel jobs on a device. */
#ifndef HALAY_KERNELS_BACKEND_H
#define HALAY_KERNELS_BACKEND_H

#include "core/device/gpu_device.h"
#include "core/settings.h"
#include "kernels/args.h"
#include "kernels/math/reductions.h"

typedef struct backend backend;

struct backend {
  const char *name;
  const allocator *device;
  /* Queues the job behind the stream's earlier work. */
  halay_status (*launch)(backend *self, const kernel_args *args, stream_handle stream);
  void (*destroy)(backend *self);

  /* For named collectives on a GPU. The host's are in cpu/elements.h, and need no back end. */
  halay_status (*convert)(backend *self, const reduce_spec *spec, const segment *segments,
                          size_t count, stream_handle stream);
  halay_status (*reduce)(backend *self, const reduce_spec *spec, strided_sources sources, void *to,
                         stream_handle stream);
  /* Sets the uint32_t at values.to to 1 if an element, of a type up to float32, is not finite. */
  halay_status (*flag_non_finite)(backend *self, halay_dtype type, segment values,
                                  stream_handle stream);
};

/* KERNELS_AUTO takes the widest vectors that this processor has. */
halay_status cpu_backend_create(kernel_choice choice, int threads, backend **result);

/* Loads every kernel now: a first launch could wait for an NCCL kernel that awaits a peer. */
halay_status cuda_backend_create(const gpu_device *gpu, backend **result);

#endif
