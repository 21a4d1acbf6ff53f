/* A seeded generator (SplitMix64) that gives the same numbers on every platform. */
#pragma once

#include <stdint.h>

static inline uint64_t random_next(uint64_t *state) {
  uint64_t bits = *state += 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31;
}

/* Returns a uniform number in [-1, 1). */
static inline float random_signed(uint64_t *state) {
  return (float)(random_next(state) >> 40) * 0x1p-23F - 1;
}
