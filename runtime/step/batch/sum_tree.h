/* The pairwise tree in which `reproducible` sums a batch's micro-batches, by their indices. A
 * subtree is a power of two of micro-batches that starts at a multiple of that number. */
#pragma once

#include <stdint.h>

/* How many micro-batches each rank takes in turn, until none is left. */
static inline uint64_t micro_batches_per_rank(uint64_t total, int ranks) {
  return (total + (uint64_t)ranks - 1) / (uint64_t)ranks;
}

/* The length of the largest subtree that starts at `first`, and ends at `end` or earlier. */
static inline uint64_t subtree_length(uint64_t first, uint64_t end) {
  uint64_t length = 1;
  while (first % (2 * length) == 0 && first + 2 * length <= end) length *= 2;
  return length;
}

/* The fewest subtrees that make up the micro-batches from `first` to `end`. */
static inline int subtree_count(uint64_t first, uint64_t end) {
  int count = 0;
  for (; first < end; first += subtree_length(first, end)) count++;
  return count;
}
