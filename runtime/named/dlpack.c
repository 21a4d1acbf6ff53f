/* Fills in a halay_op from another framework's DLPack tensors. */
#include "core/device/dtype.h"
#include "core/sized_struct.h"
#include "runtime/model/shapes.h"

#include <dlpack/dlpack.h>
#include <halay/collectives.h>
#include <halay/param.h>

enum { DLPACK_BOOL = 6 }; /* which headers before 0.8 lack */

typedef struct tensor_view {
  void *data;
  halay_dtype dtype;
  size_t bytes;
  bool on_gpu;
} tensor_view;

#define REFUSE(...) FAIL(HALAY_ERROR_ARGUMENT, "halay_op_from_dlpack: " __VA_ARGS__)

static halay_status find_dtype(const char *part, DLDataType type, halay_dtype *found) {
  static const uint8_t codes[] = {kDLFloat, kDLFloat, kDLBfloat,  kDLFloat, kDLInt,
                                  kDLInt,   kDLInt,   kDLInt,     kDLUInt,  kDLUInt,
                                  kDLUInt,  kDLUInt,  DLPACK_BOOL};
  for (*found = HALAY_F32; *found <= HALAY_BOOL; ++*found)
    if (type.lanes == 1 && type.code == codes[*found] && type.bits == 8 * dtype_bytes(*found))
      return HALAY_OK;
  return REFUSE("%s has the type code %d with %d bits and %d lane(s), which Halay does not have",
                part, type.code, type.bits, type.lanes);
}

static halay_status view(const char *part, const DLTensor *tensor, tensor_view *result) {
  int64_t shape[HALAY_MAX_DIMS];
  size_t length = 0;
  TRY(find_dtype(part, tensor->dtype, &result->dtype));
  TRY(shape_read(part, NULL, tensor->shape, tensor->ndim, shape, &length));
  int64_t dense = 1;
  for (int axis = tensor->ndim - 1; axis >= 0 && tensor->strides && length > 0;
       dense *= shape[axis--])
    if (shape[axis] > 1 && tensor->strides[axis] != dense)
      return REFUSE("%s is not dense in dimension %d; make it contiguous first", part, axis);
  DLDeviceType where = tensor->device.device_type;
  result->on_gpu = where == kDLCUDA || where == kDLCUDAManaged;
  if (!result->on_gpu && where != kDLCPU && where != kDLCUDAHost)
    return REFUSE("%s is on a device of type %d, not on the CPU or CUDA", part, (int)where);
  result->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
  result->bytes = length * dtype_bytes(result->dtype);
  return HALAY_OK;
}

halay_status halay_op_from_dlpack(halay_op *op, const void *input, const void *output) {
  REQUIRE(op);
  halay_op filled;
  TRY(sized_struct_read("halay_op", op, &filled, sizeof filled));
  const DLTensor *leading = input ? input : output;
  if (!leading) return REFUSE("both tensors are NULL");
  tensor_view in = {0};
  tensor_view out = {0};
  if (input) TRY(view("the input", input, &in));
  if (output) TRY(view("the output", output, &out));
  if (input && output && (in.dtype != out.dtype || in.on_gpu != out.on_gpu))
    return REFUSE("the input and the output differ in type or device");
  bool keeps_shape = filled.kind == HALAY_ALLREDUCE || filled.kind == HALAY_BROADCAST;
  if (input && output && keeps_shape && in.bytes != out.bytes)
    return REFUSE("the input has %zu bytes, but the output %zu", in.bytes, out.bytes);
  filled.dtype = input ? in.dtype : out.dtype;
  filled.on_gpu = in.on_gpu || out.on_gpu;
  filled.shape = leading->ndim > 0 ? leading->shape : NULL;
  filled.ndim = leading->ndim;
  filled.input = in.data;
  filled.output = out.data;
  filled.output_bytes = out.bytes;
  sized_struct_write(op, &filled, sizeof filled);
  return HALAY_OK;
}
