/* Blocks run one at a time. Blocks and threads run from last to first, so that a kernel that relies
 * on ascending order gives a wrong answer. */
#include "tests/doubles/simt.h"

#include "tests/doubles/internal.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MAX_PARAMETER_BYTES = 4096, MAX_KERNELS = 256 };
enum { STACK_BYTES = 64 << 10, JUMP_WORDS = 5 };

typedef enum fiber_state { FINISHED, RUNNABLE, AT_BARRIER, AT_SHUFFLE } fiber_state;

typedef struct fiber {
  fiber_state state;
  float shuffle_input, shuffle_result;
  unsigned distance;
  void *resume[JUMP_WORDS];
  bool has_started;
} fiber;

typedef struct launch {
  simt_kernel kernel;
  simt_caller call;
  unsigned blocks, threads;
  alignas(16) char parameter[MAX_PARAMETER_BYTES];
} launch;

uint3 threadIdx, blockIdx, blockDim, gridDim;

static fiber fibers[MAX_THREADS];
static alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
static void *scheduler[JUMP_WORDS];
static const launch *running;
static simt_kernel loaded[MAX_KERNELS];

/* ---- Fibers. They switch with __builtin_longjmp, because swapcontext makes a system call each
 * time, which would take most of the run. */

static void long_jump(void **to) { __builtin_longjmp(to, 1); }
/* The pointer is volatile to hide the callee from GCC. Otherwise callers would keep values in the
 * registers that long_jump leaves alone, although the other fibers overwrite every register. */
static void (*const volatile jump)(void **to) = long_jump;

__attribute__((noinline)) static void yield(fiber_state state) {
  fibers[threadIdx.x].state = state;
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

static void run_threads(void) {
  for (;;) {
    running->call(running->kernel, running->parameter);
    yield(FINISHED);
  }
}

__attribute__((noinline)) static void start_fiber(void) {
  static ucontext_t start;
  fibers[threadIdx.x].has_started = true;
  getcontext(&start);
  start.uc_stack = (stack_t){.ss_sp = stacks[threadIdx.x], .ss_size = STACK_BYTES};
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

__attribute__((noinline)) static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (!fibers[threadIdx.x].has_started) start_fiber();
  jump(fibers[threadIdx.x].resume);
}

/* ---- Warps and blocks. */

static unsigned count_in(fiber_state state, unsigned first, unsigned count) {
  unsigned found = 0;
  for (unsigned i = first; i < first + count; i++) found += fibers[i].state == state;
  return found;
}

/* Runs the warp until each lane has finished or reached a barrier. */
static void run_warp(unsigned first) {
  for (;;) {
    for (unsigned i = first + WARP; i-- > first;)
      if (fibers[i].state == RUNNABLE) resume(i);
    unsigned shuffling = count_in(AT_SHUFFLE, first, WARP);
    if (shuffling == 0) return;
    if (shuffling < WARP) violation("only %u lanes of a warp reach a shuffle", shuffling);
    for (unsigned lane = 0; lane < WARP; lane++) {
      fiber *self = &fibers[first + lane];
      self->shuffle_result =
          lane + self->distance < WARP ? self[self->distance].shuffle_input : self->shuffle_input;
      self->state = RUNNABLE;
    }
  }
}

static void run_block(unsigned threads) {
  note_block_start();
  for (unsigned waiting = threads; waiting > 0;) {
    for (unsigned i = 0; i < threads; i++) fibers[i].state = RUNNABLE;
    for (unsigned end = threads; end > 0; end -= WARP) run_warp(end - WARP);
    waiting = count_in(AT_BARRIER, 0, threads);
    if (waiting > 0 && waiting < threads)
      violation("only %u threads of a block reach a barrier", waiting);
    note_barrier();
  }
}

static bool run_grid(void *argument) {
  running = argument;
  open_gpu_memory();
  note_kernel_start();
  gridDim.x = running->blocks;
  blockDim.x = running->threads;
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) run_block(blockDim.x);
  return true;
}

void simt_barrier(void) { yield(AT_BARRIER); }

float simt_shuffle_down(unsigned mask, float value, unsigned distance) {
  if (mask != ~0U) violation("only shuffles of a whole warp are modelled");
  fibers[threadIdx.x].shuffle_input = value;
  fibers[threadIdx.x].distance = distance;
  yield(AT_SHUFFLE);
  return fibers[threadIdx.x].shuffle_result;
}

void simt_access(const void *memory, size_t bytes, bool is_write) {
  if ((uintptr_t)memory & (bytes - 1))
    violation("a kernel's access of %zu bytes is misaligned", bytes);
  require_gpu_memory("a kernel", memory, bytes);
  note_access(memory, bytes, is_write);
  counters.bytes += bytes;
  if (bytes == sizeof(float4)) counters.wide_bytes += bytes;
}

void simt_table_access(const void *memory, size_t bytes, bool is_write) {
  require_gpu_memory("a kernel", memory, bytes);
  note_table_access(memory, bytes, is_write);
}

void simt_fence(void) { note_fence(); }

void simt_atomic(const unsigned *counter) {
  require_gpu_memory("a kernel", counter, sizeof *counter);
  note_atomic(counter);
}

/* ---- Launching. */

/* Returns whether the kernel was loaded already. */
static bool load(simt_kernel kernel) {
  int i = 0;
  while (loaded[i] && loaded[i] != kernel && i + 1 < MAX_KERNELS) i++;
  bool was_loaded = loaded[i] == kernel;
  loaded[i] = kernel;
  return was_loaded;
}

cudaError_t simt_load_kernel(simt_kernel kernel) {
  CUDA_CALL;
  load(kernel);
  return cudaSuccess;
}

cudaError_t simt_launch(simt_kernel kernel, simt_caller call, dim3 grid, dim3 block,
                        const void *parameter, size_t bytes, cudaStream_t stream) {
  CUDA_CALL;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > MAX_THREADS ||
      bytes > MAX_PARAMETER_BYTES)
    violation("a launch has %u blocks of %u threads, and %zu bytes of parameters", grid.x, block.x,
              bytes);
  if (block.x % WARP != 0 || grid.y * grid.z * block.y * block.z != 1)
    violation("only whole warps in one dimension are modelled");
  if (!load(kernel) && !is_done(latest_nccl_work))
    violation("a kernel's first launch loads it, which may wait for an NCCL kernel");
  launch queued = {.kernel = kernel, .call = call, .blocks = grid.x, .threads = block.x};
  memcpy(queued.parameter, parameter, bytes);
  enqueue("kernel", stream, current_gpu(), run_grid, &queued, offsetof(launch, parameter) + bytes);
  counters.launches++;
  return cudaSuccess;
}
