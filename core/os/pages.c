#include "core/os/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1; older kernels refuse it, which does no harm */
#endif

size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t gap_to_huge_page(const void *address) {
  return round_up((uintptr_t)address, HUGE_PAGE_BYTES) - (uintptr_t)address;
}

static char *map_aligned(size_t bytes, int protection) {
  bytes = round_up(bytes, page_bytes());
  char *start = mmap(NULL, bytes + HUGE_PAGE_BYTES, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  size_t gap = gap_to_huge_page(start);
  if (gap > 0) munmap(start, gap);
  munmap(start + gap + bytes, HUGE_PAGE_BYTES - gap);
  return start + gap;
}

void *pages_map(size_t bytes) {
  void *memory = map_aligned(bytes, PROT_READ | PROT_WRITE);
  if (memory) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

void pages_unmap(void *memory, size_t bytes) { munmap(memory, bytes); }

void *pages_map_file(int file, size_t bytes) {
  void *place = map_aligned(bytes, PROT_NONE);
  if (!place) return NULL;
  if (mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED)
    return place;
  pages_unmap(place, bytes);
  return NULL;
}

/* The kernel does the stores in read(), so a page that cannot be allocated gives an error code and
 * not SIGBUS. */
static bool fill_from(int zeros, char *memory, size_t bytes) {
  while (bytes > 0) {
    ssize_t filled = read(zeros, memory, bytes);
    if (filled < 0 && errno == EINTR) continue;
    if (filled <= 0) return false;
    memory += filled;
    bytes -= (size_t)filled;
  }
  return true;
}

bool pages_claim(void *shared, size_t bytes) {
  int zeros = open("/dev/zero", O_RDONLY | O_CLOEXEC);
  if (zeros < 0) return false;
  char *memory = shared;
  bool claimed = true;
  for (size_t at = gap_to_huge_page(memory); claimed && at + HUGE_PAGE_BYTES <= bytes;
       at += HUGE_PAGE_BYTES) {
    /* MADV_COLLAPSE needs at least one page of the range to exist. */
    claimed = fill_from(zeros, memory + at, 1);
    if (madvise(memory + at, HUGE_PAGE_BYTES, MADV_COLLAPSE) != 0 && errno == EINVAL) break;
  }
  claimed = claimed && fill_from(zeros, memory, bytes);
  close(zeros);
  return claimed;
}
