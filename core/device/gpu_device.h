/* The interface to one GPU. Each call makes that GPU current, and afterwards restores the thread's
 * previous GPU, if it had one. */
#pragma once

#include "core/device/device.h"

#include <stdbool.h>

/* A CUDA event. An event that was never recorded counts as done. */
typedef struct device_event *event_handle;

enum { GPU_UUID_BYTES = 16 };

typedef struct gpu_device gpu_device;

struct gpu_device {
  allocator base;
  int index, multiprocessors, compute_capability_major;
  size_t memory_bytes;
  char model[64];
  char uuid[GPU_UUID_BYTES];

  stream_handle zeroing; /* This stream never has work that could wait for another rank. */
  /* The driver's cuCtxGetCurrent, or NULL if that cannot be found. */
  int (*current_context)(void **context);

  /* Optional. Called for each HALAY_ERROR_DEVICE, after the error text is set. */
  void (*on_fault)(void *listener);
  void *listener;

  /* These bracket calls that use the current GPU. `leave` takes the value that `enter` gave. */
  halay_status (*enter)(const gpu_device *self, int *previous);
  void (*leave)(const gpu_device *self, int previous);
  /* Makes the GPU current for the calling thread, and does not restore the previous one. */
  halay_status (*select)(const gpu_device *self);
  /* For a thread of Halay's own. Makes the GPU current, and keeps the thread's calls from
   * invalidating a CUDA graph that the program is capturing. */
  halay_status (*adopt_thread)(const gpu_device *self);
  /* Turns the code that the CUDA call `what` returned into a status. */
  halay_status (*check)(const gpu_device *self, const char *what, int code);

  /* As base.allocate, but the memory is not zeroed. */
  halay_status (*allocate_scratch)(const gpu_device *self, size_t bytes, const char *purpose,
                                   void **memory);
  /* These two are ordered in the stream and never wait for the GPU. The memory is not zeroed. */
  halay_status (*allocate_async)(const gpu_device *self, size_t bytes, const char *purpose,
                                 stream_handle stream, void **memory);
  void (*release_async)(const gpu_device *self, void *memory, stream_handle stream);

  halay_status (*allocate_pinned)(const gpu_device *self, size_t bytes, void **memory);
  void (*release_pinned)(const gpu_device *self, void *memory);
  /* Returns whether kernels on this GPU can use the address. */
  bool (*holds)(const gpu_device *self, const void *memory);
  /* Host memory must be pinned, and must not be touched until the stream has run the copy. */
  halay_status (*copy)(const gpu_device *self, void *to, const void *from, size_t bytes,
                       stream_handle stream);

  /* The stream has the highest priority, and does not synchronize with the default stream. */
  halay_status (*create_stream)(const gpu_device *self, stream_handle *stream);
  void (*destroy_stream)(const gpu_device *self, stream_handle stream);
  halay_status (*create_event)(const gpu_device *self, event_handle *event);
  void (*destroy_event)(const gpu_device *self, event_handle event);
  halay_status (*record)(const gpu_device *self, event_handle event, stream_handle stream);
  halay_status (*wait)(const gpu_device *self, stream_handle stream, event_handle event);
  halay_status (*query)(const gpu_device *self, event_handle event, bool *is_done);
  /* Waits for every stream, with no deadline. */
  halay_status (*synchronize)(const gpu_device *self);

  void (*destroy)(gpu_device *self);
};

/* Opens visible GPU `index`, or for -1 chooses one by `local_rank`. Returns HALAY_ERROR_UNSUPPORTED
 * if no GPU is available. */
halay_status gpu_device_open(int index, int local_rank, gpu_device **result);

extern const bool gpu_device_is_built;
