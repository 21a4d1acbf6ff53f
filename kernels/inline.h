#pragma once

/* The loops rely on inlining to compile away the branches on their constant arguments. */
#ifdef __CUDACC__
#define KERNEL_INLINE static __device__ __forceinline__
#elif !defined(__OPTIMIZE__) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
/* Unoptimized or sanitized, that much inlined code would take minutes to compile. */
#define KERNEL_INLINE static inline
#else
#define KERNEL_INLINE static inline __attribute__((always_inline))
#endif

#ifdef __cplusplus
#define KERNEL_CONSTEXPR constexpr
#else
#define KERNEL_CONSTEXPR
#endif
