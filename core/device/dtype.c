#include "core/device/dtype.h"

#include "core/util.h"

static const struct {
  const char *name;
  size_t bytes;
} dtypes[] = {
    [HALAY_F32] = {"float32", 4}, [HALAY_F16] = {"float16", 2}, [HALAY_BF16] = {"bfloat16", 2},
    [HALAY_F64] = {"float64", 8}, [HALAY_I8] = {"int8", 1},     [HALAY_I16] = {"int16", 2},
    [HALAY_I32] = {"int32", 4},   [HALAY_I64] = {"int64", 8},   [HALAY_U8] = {"uint8", 1},
    [HALAY_U16] = {"uint16", 2},  [HALAY_U32] = {"uint32", 4},  [HALAY_U64] = {"uint64", 8},
    [HALAY_BOOL] = {"bool", 1},
};

bool dtype_is_valid(halay_dtype dtype) { return (size_t)dtype < LENGTH(dtypes); }
size_t dtype_bytes(halay_dtype dtype) { return dtypes[dtype].bytes; }
const char *dtype_name(halay_dtype dtype) { return dtypes[dtype].name; }
