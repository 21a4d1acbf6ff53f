#include "tests/support/tensors.h"

#include "core/device/dtype.h"
#include "kernels/cpu/float16.h"
#include "runtime/context.h"
#include "tests/support/device_memory.h"

bool job_has_gpu(void) { return halay_gpu_index(context) >= 0; }

void *tensor_allocate(bool on_gpu, size_t length) {
  return on_gpu ? device_floats(context, 2 * length + 2) : zeros(length, 8);
}

void tensor_free(bool on_gpu, void *memory) {
  if (on_gpu)
    device_free(context, memory);
  else
    free(memory);
}

static void put(void *array, halay_dtype dtype, size_t i, double value) {
  int64_t whole = dtype > HALAY_F64 ? (int64_t)value : 0;
  if (dtype == HALAY_F32) ((float *)array)[i] = (float)value;
  if (dtype == HALAY_F16) ((uint16_t *)array)[i] = to_f16((float)value);
  if (dtype == HALAY_BF16) ((uint16_t *)array)[i] = to_bf16((float)value);
  if (dtype == HALAY_F64) ((double *)array)[i] = value;
  if (dtype == HALAY_BOOL) whole = value != 0;
  if (dtype > HALAY_F64) memcpy((char *)array + i * dtype_bytes(dtype), &whole, dtype_bytes(dtype));
}

static double get(const void *array, halay_dtype dtype, size_t i) {
  switch (dtype) {
  case HALAY_F32: return ((const float *)array)[i];
  case HALAY_F16: return from_f16(((const uint16_t *)array)[i]);
  case HALAY_BF16: return from_bf16(((const uint16_t *)array)[i]);
  case HALAY_F64: return ((const double *)array)[i];
  case HALAY_I8: return ((const int8_t *)array)[i];
  case HALAY_I16: return ((const int16_t *)array)[i];
  case HALAY_I32: return ((const int32_t *)array)[i];
  case HALAY_I64: return (double)((const int64_t *)array)[i];
  case HALAY_U16: return ((const uint16_t *)array)[i];
  case HALAY_U32: return ((const uint32_t *)array)[i];
  case HALAY_U64: return (double)((const uint64_t *)array)[i];
  default: return ((const uint8_t *)array)[i];
  }
}

double as_stored(halay_dtype dtype, double value) {
  /* Heap memory may be accessed as any type. It is allocated only once, because the sanitizers make
   * each allocation slow. */
  static void *stored;
  if (!stored) stored = zeros(1, 8);
  put(stored, dtype, 0, value);
  return get(stored, dtype, 0);
}

void tensor_write(bool on_gpu, void *memory, halay_dtype dtype, const double *values,
                  size_t length) {
  void *host = on_gpu ? zeros(length, 8) : memory;
  for (size_t i = 0; i < length; i++) put(host, dtype, i, values[i]);
  if (!on_gpu) return;
  OK(gpu_upload(context->gpu, memory, host, length * dtype_bytes(dtype), NULL));
  free(host);
}

void tensor_read(bool on_gpu, const void *memory, halay_dtype dtype, double *values,
                 size_t length) {
  void *copy = on_gpu ? zeros(length, 8) : NULL;
  if (on_gpu) OK(gpu_download(context->gpu, copy, memory, length * dtype_bytes(dtype), NULL));
  for (size_t i = 0; i < length; i++) values[i] = get(on_gpu ? copy : memory, dtype, i);
  free(copy);
}
