/* A back end runs kernels on one device. cpu/backend.c and cuda/backend.c implement it. */
#pragma once

#include "core/device/gpu_device.h"
#include "core/settings.h"
#include "kernels/args.h"
#include "kernels/math/reductions.h"

typedef struct backend backend;

struct backend {
  const char *name;
  const allocator *device;
  /* A GPU queues the kernel on the stream. The CPU runs it before returning. */
  halay_status (*launch)(backend *self, const kernel_args *args, stream_handle stream);
  void (*destroy)(backend *self);

  /* The rest are GPUs only. Their counterparts in cpu/reduce.h need no back end. */
  halay_status (*convert)(backend *self, const reduce_spec *spec, const segment *segments,
                          size_t count, stream_handle stream);
  halay_status (*reduce)(backend *self, const reduce_spec *spec, strided_sources sources, void *to,
                         stream_handle stream);
  /* Sets the uint32_t at values.to to 1 if a float32 or 16-bit float element is not finite. */
  halay_status (*flag_non_finite)(backend *self, halay_dtype type, segment values,
                                  stream_handle stream);
};

/* KERNELS_AUTO takes the widest vectors that this processor has. */
halay_status cpu_backend_create(kernel_choice choice, int threads, backend **result);

/* Loads every kernel now. Loading one at its first launch could deadlock, by waiting for an NCCL
 * kernel that is itself waiting for a peer. */
halay_status cuda_backend_create(const gpu_device *gpu, backend **result);
