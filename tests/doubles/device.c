/* CUDA's calls for the driver, devices and errors, and the state that all doubles share. */
#include "tests/doubles/internal.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

double_counters counters;
double_faults faults;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool has_sticky_error;
static _Thread_local cudaError_t last_error;
static _Thread_local int current;
static _Thread_local bool has_context, is_capture_relaxed;

int take_lock(void) { return pthread_mutex_lock(&lock); }

void drop_lock(const int *held) {
  (void)held;
  close_gpu_memory();
  pthread_mutex_unlock(&lock);
}

void pause_unlocked(unsigned microseconds) {
  drop_lock(NULL);
  usleep(microseconds);
  take_lock();
}

void violation(const char *format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "double: %s\n", message);
  abort();
}

int getenv_int(const char *variable, int fallback) {
  const char *text = getenv(variable);
  return text ? (int)strtol(text, NULL, 10) : fallback;
}

bool is_watchdog(void) {
  static _Thread_local char name[16];
  if (!name[0]) pthread_getname_np(pthread_self(), name, sizeof name);
  return strcmp(name, "halay-watchdog") == 0;
}

bool may_invalidate_capture(void) { return is_watchdog() && !is_capture_relaxed; }
bool counts_down(size_t *counter) { return *counter > 0 && !is_watchdog() && --*counter == 0; }
bool gpu_has_sticky_error(void) { return has_sticky_error; }
cudaError_t raise_error(cudaError_t code) { return last_error = code; }
int current_gpu(void) { return current; }

/* Returns -1 if there is no such visible GPU. As in CUDA, CUDA_VISIBLE_DEVICES ends at its first
 * entry that names no GPU. */
int physical_gpu(int visible) {
  int installed = getenv_int("DOUBLE_GPUS", MAX_GPUS);
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return visible < installed ? visible : -1;
  for (char *end = NULL;; list = end + (*end == ',')) {
    long named = strtol(list, &end, 10);
    if (end == list || named < 0 || named >= installed) return -1;
    if (visible-- == 0) return (int)named;
  }
}

int gpu_identity(int visible) {
  const char *host = getenv("DOUBLE_HOST");
  return (host ? host[0] : 0) * MAX_GPUS + physical_gpu(visible);
}

static int driver_version(void) { return getenv_int("DOUBLE_DRIVER_VERSION", CUDART_VERSION); }

cudaError_t begin_cuda_call(void) {
  while (faults.watchdog_blocks && is_watchdog()) pause_unlocked(100000);
  /* The watchdog skips these checks, because a test may change the emulated machine for a new
   * context while an older context's watchdog still runs. */
  if (!is_watchdog()) {
    if (driver_version() / 1000 < CUDART_VERSION / 1000)
      return raise_error(cudaErrorInsufficientDriver);
    if (physical_gpu(0) < 0) return raise_error(cudaErrorNoDevice);
  }
  has_sticky_error |= counts_down(&faults.calls_until_error);
  return has_sticky_error ? raise_error(cudaErrorIllegalAddress) : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
  *driverVersion = driver_version();
  return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
  cudaError_t code = last_error;
  last_error = cudaSuccess;
  return code;
}

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal address" : "another error";
}

cudaError_t cudaGetDeviceCount(int *count) {
  CUDA_CALL;
  for (*count = 0; physical_gpu(*count) >= 0;) ++*count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  CUDA_CALL;
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUDA_CALL;
  if (device < 0 || physical_gpu(device) < 0) return raise_error(cudaErrorInvalidDevice);
  current = device;
  has_context = true;
  counters.gpus_with_context |= 1U << device;
  return cudaSuccess;
}

int cuCtxGetCurrent(void **context) {
  *context = has_context ? &counters : NULL;
  return 0;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  is_capture_relaxed = *mode == cudaStreamCaptureModeRelaxed;
  *mode = cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
  CUDA_CALL;
  *prop = (struct cudaDeviceProp){.name = "Emulated GPU", .multiProcessorCount = 1};
  prop->major = getenv_int("DOUBLE_COMPUTE_MAJOR", 8);
  prop->totalGlobalMem = (size_t)16 << 30;
  memcpy(prop->uuid.bytes, &(int){gpu_identity(device)}, sizeof(int));
  return cudaSuccess;
}
