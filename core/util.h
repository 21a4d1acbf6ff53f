#pragma once

#include <stddef.h>
#include <time.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
static inline size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

/* The number of terms in the left subtree of a pairwise sum of `count` terms, which is the greatest
 * power of two below `count`. `count` must be at least 2. */
static inline int tree_left_size(int count) {
  return 1 << (31 - __builtin_clz((unsigned)count - 1));
}

static inline double now_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* `seconds` must be below 1. */
static inline void nap(double seconds) {
  struct timespec length = {0, (long)(seconds * 1e9)};
  nanosleep(&length, NULL);
}

/* Tells the CPU that the caller is in a spin loop. */
static inline void cpu_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}
