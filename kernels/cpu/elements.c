#include "kernels/cpu/elements.h"

#include "core/dtype.h"

#include <string.h>

/* Every processor with AVX2 has F16C. */
void cpu_reduce(const formula *how, const reduce_job *job) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    cpu_reduce_avx2(how, job);
    return;
  }
#endif
  cpu_reduce_reference(how, job);
}

void cpu_convert(const formula *how, const segment *segments, size_t count) {
  size_t width = dtype_bytes(how->to);
  bool is_plain = is_plain_copy(how);
  for (const segment *one = segments; one < segments + count; one++) {
    if (one->length == 0 || (is_plain && one->from == one->to)) continue;
    if (!one->from)
      memset(one->to, 0, one->length * width);
    else if (is_plain)
      memcpy(one->to, one->from, one->length * width);
    else
      cpu_reduce(how, &(reduce_job){&one->from, &one->to, 1, 1, one->length});
  }
}
