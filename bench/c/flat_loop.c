#include "bench/c/flat_loop.h"

#include "cli/errors.h"

#include <math.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORIZED
#endif

typedef struct flat_loop {
  variant base;
  MPI_Win window;
  float *weights, *grads, *peer_weights, *peer_grads;
  float *m, *v;
  size_t parameters;
  size_t first, length; /* of this rank's shard */
  unsigned shift;
} flat_loop;

static inline float update_moments(float g, float *m, float *v) {
  *m = 0.9F * *m + 0.1F * g;
  *v = 0.999F * *v + 0.001F * g * g;
  return *m / (sqrtf(*v) + 1e-6F);
}

VECTORIZED static void adamw_pass(size_t length, const float *restrict g0, const float *restrict g1,
                                  float *restrict m, float *restrict v, float *restrict w0,
                                  float *restrict w1) {
  for (size_t i = 0; i < length; i++) {
    float a = update_moments(0.5F * (g0[i] + g1[i]), &m[i], &v[i]);
    w0[i] = w1[i] = w0[i] - BENCH_LR * (a + BENCH_WEIGHT_DECAY * w0[i]);
  }
}

/* Overwrites g0 with LAMB's update u, which the second pass applies. */
VECTORIZED static void lamb_first_pass(size_t length, float *restrict g0, const float *restrict g1,
                                       float *restrict m, float *restrict v,
                                       const float *restrict w, float squares[2]) {
  float w_squares = 0;
  float u_squares = 0;
  for (size_t i = 0; i < length; i++) {
    g0[i] = update_moments(0.5F * (g0[i] + g1[i]), &m[i], &v[i]) + BENCH_WEIGHT_DECAY * w[i];
    w_squares += w[i] * w[i];
    u_squares += g0[i] * g0[i];
  }
  squares[0] = w_squares;
  squares[1] = u_squares;
}

VECTORIZED static void lamb_second_pass(size_t length, float rate, const float *restrict u,
                                        float *restrict w0, float *restrict w1) {
  for (size_t i = 0; i < length; i++) w0[i] = w1[i] = w0[i] - rate * u[i];
}

static void run_adamw(variant *base) {
  flat_loop *self = (flat_loop *)base;
  size_t at = self->first;
  MPI_Barrier(MPI_COMM_WORLD);
  adamw_pass(self->length, self->grads + at, self->peer_grads + at, self->m, self->v,
             self->weights + at, self->peer_weights + at);
  MPI_Barrier(MPI_COMM_WORLD);
}

static void run_lamb(variant *base) {
  flat_loop *self = (flat_loop *)base;
  size_t at = self->first;
  float squares[2];
  MPI_Barrier(MPI_COMM_WORLD);
  lamb_first_pass(self->length, self->grads + at, self->peer_grads + at, self->m, self->v,
                  self->weights + at, squares);
  MPI_Allreduce(MPI_IN_PLACE, squares, 2, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  lamb_second_pass(self->length, BENCH_LR * sqrtf(squares[0] / squares[1]), self->grads + at,
                   self->weights + at, self->peer_weights + at);
  MPI_Barrier(MPI_COMM_WORLD);
}

static void prepare(variant *base) {
  flat_loop *self = (flat_loop *)base;
  fill(self->grads, self->parameters, self->shift += 37);
}

static void destroy(variant *base) {
  flat_loop *self = (flat_loop *)base;
  MPI_Win_free(&self->window);
  free(self->m);
  free(self->v);
  free(self);
}

static bool applies(const step_config *config, size_t window_bytes) {
  struct statvfs disk;
  int fits = statvfs("/dev/shm", &disk) == 0 &&
             disk.f_bavail * disk.f_frsize > 3 * window_bytes + (16 << 20);
  MPI_Allreduce(MPI_IN_PLACE, &fits, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
  return fits && halay_size(config->context) == 2 && halay_host_count(config->context) == 1 &&
         config->max_grad_norm == 0 &&
         (strcmp(config->optimizer, "adamw") == 0 || strcmp(config->optimizer, "lamb") == 0);
}

static float *cache_aligned_part(MPI_Win window, int rank) {
  MPI_Aint bytes = 0;
  int unit = 0;
  char *base = NULL;
  MPI_Win_shared_query(window, rank, &bytes, &unit, &base);
  return (float *)(base + (64 - (uintptr_t)base % 64));
}

static float *cache_aligned_zeros(size_t length) {
  size_t bytes = (length / 16 + 1) * 64;
  float *memory = aligned_alloc(64, bytes);
  if (memory) return memset(memory, 0, bytes);
  halay_fail(HALAY_ERROR_RESOURCE, "out of memory for the flat loop");
  exit_with_error();
}

void add_flat_loop_variant(const step_config *config, timing *times) {
  size_t padded = (config->model.parameters + 31) / 32 * 32;
  size_t bytes = 2 * padded * sizeof(float) + 64;
  if (!applies(config, bytes)) return;
  int rank = halay_rank(config->context);
  bool is_lamb = strcmp(config->optimizer, "lamb") == 0;
  flat_loop *self = allocate(1, sizeof *self);
  *self = (flat_loop){.base = {"flat_loop", "one-tensor loop, no checks", prepare,
                               is_lamb ? run_lamb : run_adamw, destroy, NULL},
                      .m = cache_aligned_zeros(padded / 2),
                      .v = cache_aligned_zeros(padded / 2),
                      .parameters = padded,
                      .first = (size_t)rank * padded / 2,
                      .length = padded / 2,
                      .shift = (unsigned)rank};
  void *own = NULL;
  MPI_Win_allocate_shared((MPI_Aint)bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &own, &self->window);
  self->weights = cache_aligned_part(self->window, rank);
  self->peer_weights = cache_aligned_part(self->window, 1 - rank);
  self->grads = self->weights + padded;
  self->peer_grads = self->peer_weights + padded;
  fill(self->weights, padded, 0);
  timing_add(times, &self->base);
}
