/* A context's settings: from the caller's options, else the environment, else the defaults. */
#pragma once

#include "core/log.h"
#include "core/os/environment.h"

#include <stdbool.h>

enum { MAX_THREADS = 1024 };

typedef enum transport_choice {
  TRANSPORT_AUTO,
  TRANSPORT_SHARED_MEMORY,
  TRANSPORT_MESSAGES,
  TRANSPORT_NCCL,
  TRANSPORT_CHOICES
} transport_choice;

typedef enum kernel_choice {
  KERNELS_AUTO,
  KERNELS_REFERENCE,
  KERNELS_AVX2,
  KERNELS_AVX512,
  KERNELS_NEON,
  KERNEL_CHOICES
} kernel_choice;

typedef enum device_choice {
  DEVICE_CPU,
  DEVICE_CUDA,
  DEVICE_AUTO,
  DEVICE_DEFERRED,
  DEVICE_CHOICES
} device_choice;

extern const char *const device_names[DEVICE_CHOICES];
extern const char *const transport_names[TRANSPORT_CHOICES];
extern const char *const kernel_names[KERNEL_CHOICES];

/* How long a wait for another rank may last before it warns, and before it fails. Either may be
 * infinite. */
typedef struct timeouts {
  double warning_seconds, timeout_seconds;
} timeouts;

typedef struct settings {
  device_choice device;
  int gpu_index; /* -1 chooses by the local rank. */
  transport_choice transport;
  kernel_choice kernels;
  int threads; /* 0 uses this rank's share of the cores. */
  timeouts timeouts;
  size_t fusion_bytes;
  bool checks_replicas, prints_summary, exits_on_abort;
  char timeline[VALUE_BYTES]; /* the path, or empty for no timeline */
  logger log;
  bool (*should_cancel)(void *user);
  void *cancel_user;
} settings;

settings settings_defaults(void);

/* Overrides the defaults in `result`. `result` stays usable on failure, so the ranks can still
 * communicate to share the error. */
halay_status settings_read(const halay_options *options, settings *result);
void settings_warn_of_misspelling(const settings *self);
