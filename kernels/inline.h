#ifndef HALAY_KERNELS_INLINE_H
#define HALAY_KERNELS_INLINE_H

/* Loops rely on inlining to turn their constant arguments into straight code. */
#define KERNEL_INLINE static inline __attribute__((always_inline))

#endif
