/* Implements gpu_device.h with the CUDA runtime. */
#include "core/device/gpu_device.h"

#include "core/util.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static halay_status check(const gpu_device *self, const char *what, int code) {
  if (code == cudaSuccess) return HALAY_OK;
  cudaGetLastError();
  halay_fail(HALAY_ERROR_DEVICE, "%s failed on GPU %d: %s (CUDA error %d)", what, self->index,
             cudaGetErrorString(code), code);
  if (self->on_fault) self->on_fault(self->listener);
  return HALAY_ERROR_DEVICE;
}

/* cudaGetDevice reports GPU 0 for a thread that has chosen none. Restoring that would create a CUDA
 * context on GPU 0. */
static cudaError_t make_current(const gpu_device *self, int *previous) {
  void *context = NULL;
  *previous = self->index;
  if (self->current_context && self->current_context(&context) == 0 && !context)
    return cudaSetDevice(self->index);
  cudaError_t code = cudaGetDevice(previous);
  return code != cudaSuccess || *previous == self->index ? code : cudaSetDevice(self->index);
}

static halay_status enter(const gpu_device *self, int *previous) {
  return check(self, "cudaSetDevice", make_current(self, previous));
}

static void leave(const gpu_device *self, int previous) {
  if (previous != self->index) cudaSetDevice(previous);
}

static halay_status select_gpu(const gpu_device *self) {
  return check(self, "cudaSetDevice", cudaSetDevice(self->index));
}

static halay_status adopt_thread(const gpu_device *self) {
  enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  TRY(select_gpu(self));
  return check(self, "cudaThreadExchangeStreamCaptureMode",
               cudaThreadExchangeStreamCaptureMode(&mode));
}

/* Sets `code` to the result of `call`, made with the GPU current. */
#define ON_GPU(self, code, call)                                                                   \
  do {                                                                                             \
    int previous = 0;                                                                              \
    (code) = make_current(self, &previous);                                                        \
    if ((code) == cudaSuccess) (code) = (call);                                                    \
    leave(self, previous);                                                                         \
  } while (0)

#define TRY_CUDA(self, function, ...)                                                              \
  do {                                                                                             \
    cudaError_t outcome = cudaSuccess;                                                             \
    ON_GPU(self, outcome, function(__VA_ARGS__));                                                  \
    TRY(check(self, #function, outcome));                                                          \
  } while (0)

/* The result is ignored, because freeing fails only after a fault that other calls report. */
#define FREE_ON_GPU(self, call)                                                                    \
  do {                                                                                             \
    cudaError_t outcome = cudaSuccess;                                                             \
    ON_GPU(self, outcome, call);                                                                   \
    if (outcome != cudaSuccess) cudaGetLastError();                                                \
  } while (0)

/* ---- Memory. */

static halay_status zero(const allocator *base, void *memory, size_t bytes, stream_handle stream) {
  const gpu_device *self = (const gpu_device *)base;
  if (bytes > 0) TRY_CUDA(self, cudaMemsetAsync, memory, 0, bytes, (cudaStream_t)stream);
  return HALAY_OK;
}

static halay_status check_allocation(const gpu_device *self, cudaError_t code, size_t bytes,
                                     const char *purpose, void **memory) {
  if (code != cudaSuccess) *memory = NULL;
  if (code != cudaErrorMemoryAllocation) return check(self, "allocating memory", code);
  cudaGetLastError();
  size_t available = 0;
  size_t total = 0;
  TRY_CUDA(self, cudaMemGetInfo, &available, &total);
  return FAIL(HALAY_ERROR_RESOURCE,
              "out of memory on GPU %d: %zu MiB for %s, with %zu of %zu MiB free", self->index,
              divide_up(bytes, MIB), purpose, available / MIB, total / MIB);
}

static halay_status allocate_scratch(const gpu_device *self, size_t bytes, const char *purpose,
                                     void **memory) {
  cudaError_t code = cudaSuccess;
  ON_GPU(self, code, cudaMalloc(memory, max_size(bytes, 1)));
  return check_allocation(self, code, bytes, purpose, memory);
}

static halay_status allocate_async(const gpu_device *self, size_t bytes, const char *purpose,
                                   stream_handle stream, void **memory) {
  cudaError_t code = cudaSuccess;
  ON_GPU(self, code, cudaMallocAsync(memory, max_size(bytes, 1), (cudaStream_t)stream));
  return check_allocation(self, code, bytes, purpose, memory);
}

static void release_async(const gpu_device *self, void *memory, stream_handle stream) {
  FREE_ON_GPU(self, cudaFreeAsync(memory, (cudaStream_t)stream));
}

static halay_status allocate(const allocator *base, size_t bytes, const char *purpose,
                             void **memory) {
  const gpu_device *self = (const gpu_device *)base;
  TRY(allocate_scratch(self, bytes, purpose, memory));
  TRY(zero(base, *memory, bytes, self->zeroing));
  TRY_CUDA(self, cudaStreamSynchronize, (cudaStream_t)self->zeroing);
  return HALAY_OK;
}

static void release(const allocator *base, void *memory, size_t bytes) {
  (void)bytes;
  if (memory) FREE_ON_GPU((const gpu_device *)base, cudaFree(memory));
}

static halay_status allocate_pinned(const gpu_device *self, size_t bytes, void **memory) {
  cudaError_t code = cudaSuccess;
  ON_GPU(self, code, cudaHostAlloc(memory, bytes, cudaHostAllocDefault));
  if (code != cudaSuccess) *memory = NULL;
  if (code != cudaErrorMemoryAllocation) return check(self, "cudaHostAlloc", code);
  cudaGetLastError();
  return FAIL(HALAY_ERROR_RESOURCE, "out of memory: %zu bytes of pinned memory", bytes);
}

static void release_pinned(const gpu_device *self, void *memory) {
  if (memory) FREE_ON_GPU(self, cudaFreeHost(memory));
}

static bool holds(const gpu_device *self, const void *memory) {
  struct cudaPointerAttributes found;
  cudaError_t code = cudaSuccess;
  ON_GPU(self, code, cudaPointerGetAttributes(&found, memory));
  return check(self, "cudaPointerGetAttributes", code) == HALAY_OK &&
         (found.type == cudaMemoryTypeManaged ||
          (found.type == cudaMemoryTypeDevice && found.device == self->index));
}

static halay_status copy(const gpu_device *self, void *to, const void *from, size_t bytes,
                         stream_handle stream) {
  if (bytes > 0)
    TRY_CUDA(self, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, (cudaStream_t)stream);
  return HALAY_OK;
}

/* ---- Streams and events. */

static halay_status create_stream(const gpu_device *self, stream_handle *stream) {
  int lowest = 0;
  int highest = 0;
  cudaStream_t made = NULL;
  TRY_CUDA(self, cudaDeviceGetStreamPriorityRange, &lowest, &highest);
  TRY_CUDA(self, cudaStreamCreateWithPriority, &made, cudaStreamNonBlocking, highest);
  *stream = (stream_handle)made;
  return HALAY_OK;
}

static void destroy_stream(const gpu_device *self, stream_handle stream) {
  if (stream) FREE_ON_GPU(self, cudaStreamDestroy((cudaStream_t)stream));
}

static halay_status create_event(const gpu_device *self, event_handle *event) {
  cudaEvent_t made = NULL;
  TRY_CUDA(self, cudaEventCreateWithFlags, &made, cudaEventDisableTiming);
  *event = (event_handle)made;
  return HALAY_OK;
}

static void destroy_event(const gpu_device *self, event_handle event) {
  if (event) FREE_ON_GPU(self, cudaEventDestroy((cudaEvent_t)event));
}

static halay_status record(const gpu_device *self, event_handle event, stream_handle stream) {
  TRY_CUDA(self, cudaEventRecord, (cudaEvent_t)event, (cudaStream_t)stream);
  return HALAY_OK;
}

static halay_status wait(const gpu_device *self, stream_handle stream, event_handle event) {
  TRY_CUDA(self, cudaStreamWaitEvent, (cudaStream_t)stream, (cudaEvent_t)event, 0);
  return HALAY_OK;
}

static halay_status query(const gpu_device *self, event_handle event, bool *is_done) {
  cudaError_t code = cudaSuccess;
  ON_GPU(self, code, cudaEventQuery((cudaEvent_t)event));
  *is_done = code == cudaSuccess;
  return code == cudaErrorNotReady ? HALAY_OK : check(self, "earlier work", code);
}

static halay_status synchronize(const gpu_device *self) {
  cudaError_t code = cudaSuccess;
  ON_GPU(self, code, cudaDeviceSynchronize());
  return check(self, "earlier work", code);
}

/* ---- Opening. */

static void destroy(gpu_device *self) {
  destroy_stream(self, self->zeroing);
  free(self);
}

static halay_status count_gpus(int *count) {
  int driver = 0;
  cudaError_t code = cudaGetDeviceCount(count);
  if (code == cudaSuccess && *count > 0) return HALAY_OK;
  cudaGetLastError();
  cudaDriverGetVersion(&driver);
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (driver == 0) return FAIL(HALAY_ERROR_UNSUPPORTED, "no NVIDIA driver is installed");
  if (code == cudaErrorInsufficientDriver)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the NVIDIA driver is for CUDA %d.%d, but Halay was built with CUDA %d",
                driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  if (code != cudaSuccess && code != cudaErrorNoDevice)
    return FAIL(HALAY_ERROR_UNSUPPORTED, "CUDA cannot start: %s (CUDA error %d)",
                cudaGetErrorString(code), (int)code);
  if (!visible) return FAIL(HALAY_ERROR_UNSUPPORTED, "CUDA finds no GPU");
  return FAIL(HALAY_ERROR_UNSUPPORTED, "CUDA finds no GPU; CUDA_VISIBLE_DEVICES is '%.200s'",
              visible);
}

static halay_status start(gpu_device *gpu) {
  struct cudaDeviceProp properties;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *(void **)&gpu->current_context = dlsym(driver ? driver : RTLD_DEFAULT, "cuCtxGetCurrent");
  TRY_CUDA(gpu, cudaGetDeviceProperties, &properties, gpu->index);
  gpu->multiprocessors = properties.multiProcessorCount;
  gpu->compute_capability_major = properties.major;
  gpu->memory_bytes = properties.totalGlobalMem;
  snprintf(gpu->model, sizeof gpu->model, "%.*s", (int)sizeof gpu->model - 1, properties.name);
  memcpy(gpu->uuid, properties.uuid.bytes, sizeof gpu->uuid);
  return create_stream(gpu, &gpu->zeroing);
}

halay_status gpu_device_open(int index, int local_rank, gpu_device **result) {
  int count = 0;
  TRY(count_gpus(&count));
  if (index >= count)
    return FAIL(HALAY_ERROR_UNSUPPORTED, "there is no GPU %d; CUDA finds %d", index, count);
  gpu_device *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a GPU's handle");
  *made = (gpu_device){.base = {allocate, release, zero},
                       .index = index >= 0 ? index : local_rank % count,
                       .enter = enter,
                       .leave = leave,
                       .select = select_gpu,
                       .adopt_thread = adopt_thread,
                       .check = check,
                       .allocate_scratch = allocate_scratch,
                       .allocate_async = allocate_async,
                       .release_async = release_async,
                       .allocate_pinned = allocate_pinned,
                       .release_pinned = release_pinned,
                       .holds = holds,
                       .copy = copy,
                       .create_stream = create_stream,
                       .destroy_stream = destroy_stream,
                       .create_event = create_event,
                       .destroy_event = destroy_event,
                       .record = record,
                       .wait = wait,
                       .query = query,
                       .synchronize = synchronize,
                       .destroy = destroy};
  if (start(made) != HALAY_OK) {
    destroy(made);
    return HALAY_ERROR_UNSUPPORTED;
  }
  *result = made;
  return HALAY_OK;
}

const bool gpu_device_is_built = true;
