#ifndef HALAY_KERNELS_INLINE_H
#define HALAY_KERNELS_INLINE_H

/* Loops rely on inlining to turn their constant arguments into straight code. */
#ifdef __CUDACC__
#define KERNEL_INLINE static __device__ __forceinline__
#else
#define KERNEL_INLINE static inline __attribute__((always_inline))
#endif

#endif
