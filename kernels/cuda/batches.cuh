/* The loop that keeps a kernel's loads in flight together.
 *
 * A thread stalls at the first use of a loaded value, and no load can move above a store. So a
 * thread issues all the loads of a batch, and only then widens, computes or stores anything. */
#ifndef HALAY_KERNELS_CUDA_BATCHES_CUH
#define HALAY_KERNELS_CUDA_BATCHES_CUH

#include "kernels/inline.h"

#include <stddef.h>

/* Calls finish(index, load(index)) for this thread's indices below `end`, in rising order. Batches
 * begin at `start`, `step` apart. In each the thread has `size` indices, `gap` apart from `own` on.
 *
 * Each index has its own test against the end. So a batch that is cut short still issues its loads
 * together, and the compiler cannot move the first index's arithmetic in among the loads. */
template <int size, int gap, class Index, class Load, class Consume>
KERNEL_INLINE void for_each_in_batches(Index start, Index step, Index end, int own, Load load,
                                       Consume consume) {
#pragma unroll 1
  for (; start < end; start += step) {
    const int left = (end - start < size * gap ? (int)(end - start) : size * gap) - own;
    const size_t first = (size_t)start + (unsigned)own;
    decltype(load(first)) loaded[size] = {};
#pragma unroll
    for (int i = 0; i < size; i++)
      if (i * gap < left) loaded[i] = load(first + i * gap);
#pragma unroll
    for (int i = 0; i < size; i++)
      if (i * gap < left) consume(first + i * gap, loaded[i]);
  }
}

#endif
