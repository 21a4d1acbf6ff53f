/* GPU memory that the host cannot touch, and pinned memory.
 *
 * Addresses are never reused and a guard page follows each allocation, so that use after free and
 * overruns are caught. The pages are accessible only while queued work runs. */
#include "tests/doubles/internal.h"

#include "core/util.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE (64 * KIB)
#define ARENA_BYTES (64 * KIB * MIB)
#define GPU_BYTES (2048 * MIB)
/* Only this much of an allocation starts as garbage, since filling all of it would be slow. */
#define POISONED_BYTES (4 * MIB)
enum { MAX_PINNED = 64 };

typedef struct allocation {
  char *start, *end;
  int gpu;
} allocation;

static char *arena;
static allocation *by_page;
static word_history *histories;
static size_t first_live_page, used_pages, used_bytes;
static bool is_open;
/* With a protection key, if the CPU has them, access is switched without an mprotect of all
 * pages. */
static int key = -1;
static allocation pinned[MAX_PINNED];
static struct sigaction previous_handler;

static void explain_fault(int signal_number, siginfo_t *info, void *unused) {
  static const char message[] = "double: the host touched GPU memory\n";
  (void)unused;
  if ((uintptr_t)info->si_addr - (uintptr_t)arena < ARENA_BYTES &&
      write(STDERR_FILENO, message, sizeof message - 1))
    abort();
  sigaction(signal_number, &previous_handler, NULL);
}

static void *reserve(void *at, size_t bytes, int access) {
  void *memory = mmap(at, bytes, access,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
  if (memory == MAP_FAILED) violation("the system has no room for the GPU's memory");
  return memory;
}

static void make_arena(void) {
  arena = reserve(NULL, ARENA_BYTES, PROT_NONE);
  if (!getenv_int("DOUBLE_NO_KEYS", 0)) key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  by_page = reserve(NULL, ARENA_BYTES / PAGE * sizeof *by_page, PROT_READ | PROT_WRITE);
  histories =
      reserve(NULL, ARENA_BYTES / sizeof(float) * sizeof *histories, PROT_READ | PROT_WRITE);
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = explain_fault, .sa_flags = SA_SIGINFO},
            &previous_handler);
}

static void set_open(bool wanted) {
  if (is_open == wanted || !arena) return;
  is_open = wanted;
  if (key >= 0)
    pkey_set(key, wanted ? 0 : PKEY_DISABLE_ACCESS);
  else
    mprotect(arena + first_live_page * PAGE, (used_pages - first_live_page) * PAGE,
             wanted ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void open_gpu_memory(void) { set_open(true); }
void close_gpu_memory(void) { set_open(false); }

static const allocation *on_gpu(const void *memory, size_t bytes) {
  size_t page = ((uintptr_t)memory - (uintptr_t)arena) / PAGE;
  return page < used_pages && (const char *)memory + bytes <= by_page[page].end ? &by_page[page]
                                                                                : NULL;
}

word_history *history_of(const void *memory) {
  return on_gpu(memory, 1) ? &histories[(size_t)((const char *)memory - arena) / sizeof(float)]
                           : NULL;
}

static bool is_pinned(const char *memory, size_t bytes) {
  for (int i = 0; i < MAX_PINNED; i++)
    if (memory >= pinned[i].start && memory + bytes <= pinned[i].end) return true;
  return false;
}

void require_gpu_memory(const char *user, const void *memory, size_t bytes) {
  if (!on_gpu(memory, bytes))
    violation("%s uses %zu bytes at %p, outside any allocation on the GPU", user, bytes, memory);
}

static cudaError_t allocate(void **devPtr, size_t size) {
  close_gpu_memory();
  if (!arena) make_arena();
  size_t pages = divide_up(size, PAGE);
  if (size > GPU_BYTES - used_bytes || counts_down(&faults.allocations_until_full))
    return raise_error(cudaErrorMemoryAllocation);
  if ((used_pages + pages + 1) * PAGE > ARENA_BYTES)
    violation("the test has used up all addresses");
  char *start = *devPtr = arena + used_pages * PAGE;
  for (size_t i = 0; i < pages; i++)
    by_page[used_pages + i] = (allocation){start, start + size, current_gpu()};
  used_pages += pages + 1;
  used_bytes += size;
  mprotect(start, pages * PAGE, PROT_READ | PROT_WRITE);
  memset(start, 0xff, min_size(size, POISONED_BYTES));
  pkey_mprotect(start, pages * PAGE, key >= 0 ? PROT_READ | PROT_WRITE : PROT_NONE, key);
  counters.live_handles++;
  return cudaSuccess;
}

static const allocation *find_allocation(const void *start) {
  const allocation *found = on_gpu(start, 1);
  if (!found || found->start != start) violation("%p is freed, but is no live allocation", start);
  return found;
}

static void release(void *devPtr) {
  close_gpu_memory();
  const allocation *found = find_allocation(devPtr);
  size_t bytes = (size_t)(found->end - found->start);
  reserve(devPtr, round_up(bytes, PAGE), PROT_NONE);
  madvise(history_of(devPtr), round_up(bytes, PAGE) / sizeof(float) * sizeof *histories,
          MADV_DONTNEED);
  memset(&by_page[found - by_page], 0, divide_up(bytes, PAGE) * sizeof *by_page);
  while (first_live_page < used_pages && !by_page[first_live_page].start) first_live_page++;
  used_bytes -= bytes;
  counters.live_handles--;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
  CUDA_CALL;
  counters.allocations++;
  return allocate(devPtr, size);
}

cudaError_t cudaFree(void *devPtr) {
  CUDA_CALL;
  if (!devPtr) return cudaSuccess;
  finish_all_streams();
  release(devPtr);
  return cudaSuccess;
}

/* cudaMallocAsync and cudaFreeAsync count as writes, so any use of the memory that is not ordered
 * between them is reported as a race. */
static bool run_allocation(void *argument) {
  const allocation *found = find_allocation(*(void **)argument);
  note_access(found->start, (size_t)(found->end - found->start), true);
  return true;
}

static bool run_free(void *argument) {
  run_allocation(argument);
  release(*(void **)argument);
  return true;
}

cudaError_t cudaMallocAsync(void **devPtr, size_t size, cudaStream_t hStream) {
  CUDA_CALL;
  cudaError_t code = allocate(devPtr, size);
  if (code == cudaSuccess)
    enqueue(__func__, hStream, current_gpu(), run_allocation, devPtr, sizeof *devPtr);
  return code;
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream) {
  CUDA_CALL;
  enqueue(__func__, hStream, current_gpu(), run_free, &devPtr, sizeof devPtr);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  CUDA_CALL;
  *free = GPU_BYTES - used_bytes;
  *total = GPU_BYTES;
  return cudaSuccess;
}

static allocation *find_pinned(const void *start) {
  for (int i = 0; i < MAX_PINNED; i++)
    if (pinned[i].start == start) return &pinned[i];
  violation("there is no pinned allocation at %p, or no room for another", start);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
  CUDA_CALL;
  (void)flags;
  char *start = *pHost = reserve(NULL, size, PROT_READ | PROT_WRITE);
  *find_pinned(NULL) = (allocation){start, start + size, current_gpu()};
  counters.allocations++;
  counters.live_handles++;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr) {
  CUDA_CALL;
  finish_all_streams();
  allocation *found = find_pinned(ptr);
  munmap(ptr, (size_t)(found->end - found->start));
  *found = (allocation){0};
  counters.live_handles--;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
  CUDA_CALL;
  const allocation *found = on_gpu(ptr, 1);
  *attributes = (struct cudaPointerAttributes){
      .type = is_pinned(ptr, 1) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  if (found)
    *attributes =
        (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice, .device = found->gpu};
  return cudaSuccess;
}

typedef struct transfer {
  char *to;
  const char *from; /* NULL for a memset */
  int fill;
  size_t bytes;
} transfer;

static bool run_transfer(void *argument) {
  const transfer *self = argument;
  open_gpu_memory();
  note_access(self->from, self->bytes, false);
  note_access(self->to, self->bytes, true);
  if (self->from)
    memcpy(self->to, self->from, self->bytes);
  else
    memset(self->to, self->fill, self->bytes);
  return true;
}

static void require_copyable(const char *memory, size_t bytes) {
  if (!on_gpu(memory, bytes) && !is_pinned(memory, bytes))
    violation("cudaMemcpyAsync uses %zu bytes at %p, which are neither a GPU's nor pinned, so it "
              "may block",
              bytes, (const void *)memory);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  CUDA_CALL;
  transfer copy = {dst, src, 0, count};
  if (kind != cudaMemcpyDefault) violation("only cudaMemcpyDefault is modelled");
  require_copyable(dst, count);
  require_copyable(src, count);
  if (copy.to < copy.from + count && copy.from < copy.to + count)
    violation("cudaMemcpyAsync's ranges overlap");
  if (!on_gpu(dst, count)) counters.downloaded_bytes += count;
  enqueue(__func__, stream, current_gpu(), run_transfer, &copy, sizeof copy);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
  CUDA_CALL;
  transfer fill = {devPtr, NULL, value, count};
  require_gpu_memory(__func__, devPtr, count);
  enqueue(__func__, stream, current_gpu(), run_transfer, &fill, sizeof fill);
  return cudaSuccess;
}
