/* Element types. A trained parameter is float32, float16 or bfloat16; a variable has any type. */
#ifndef HALAY_DTYPE_H
#define HALAY_DTYPE_H

typedef enum halay_dtype {
  HALAY_F32 = 0,
  HALAY_F16 = 1,
  HALAY_BF16 = 2,
  HALAY_F64 = 3,
  HALAY_I8 = 4,
  HALAY_I16 = 5,
  HALAY_I32 = 6,
  HALAY_I64 = 7,
  HALAY_U8 = 8,
  HALAY_U16 = 9,
  HALAY_U32 = 10,
  HALAY_U64 = 11,
  HALAY_BOOL = 12
} halay_dtype;

/* The 16-bit type, if any, in which wider floats travel between ranks. */
typedef enum halay_compression {
  HALAY_COMPRESS_NONE = 0,
  HALAY_COMPRESS_F16 = 1,
  HALAY_COMPRESS_BF16 = 2
} halay_compression;

#endif
