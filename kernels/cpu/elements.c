#include "kernels/cpu/reduce.h"

#include "core/device/dtype.h"
#include "kernels/cpu/float16.h"

#include <string.h>

/* Every processor with AVX2 has F16C. */
void cpu_reduce(const reduce_spec *spec, const reduce_args *args) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    cpu_reduce_avx2(spec, args);
    return;
  }
#endif
  cpu_reduce_reference(spec, args);
}

void cpu_convert(const reduce_spec *spec, const segment *segments, size_t count) {
  size_t width = dtype_bytes(spec->to);
  bool is_plain = is_plain_copy(spec);
  for (const segment *one = segments; one < segments + count; one++) {
    if (one->length == 0 || (is_plain && one->from == one->to)) continue;
    if (!one->from)
      memset(one->to, 0, one->length * width);
    else if (is_plain)
      memcpy(one->to, one->from, one->length * width);
    else
      cpu_reduce(spec, &(reduce_args){&one->from, &one->to, 1, 1, one->length});
  }
}

/* Adding the lowest bit of the exponent carries into the sign only if all its bits are set. */
bool cpu_all_finite(const void *values, halay_dtype type, size_t length) {
  if (type == HALAY_F32) {
    uint32_t carries = 0;
    for (size_t i = 0; i < length; i++)
      carries |= (bits_of(((const float *)values)[i]) & 0x7f800000) + 0x800000;
    return carries >> 31 == 0;
  }
  uint16_t exponent = type == HALAY_F16 ? 0x7c00 : 0x7f80;
  uint16_t lowest = 0x8000 - exponent;
  uint16_t carries = 0;
  for (size_t i = 0; i < length; i++)
    carries |= (uint16_t)((((const uint16_t *)values)[i] & exponent) + lowest);
  return carries >> 15 == 0;
}
