#include "bench/c/gpu_variants.h"

#include "cli/errors.h"

#ifdef HAS_CUDA

#include "cli/cuda_calls.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if __has_include(<nccl.h>)
#include <nccl.h>
#define HAS_NCCL
#endif

typedef struct gpu_variant {
  variant base;
  halay_dtype dtype;
  size_t bytes;
  char *source;           /* float32 values from which each run's inputs are copied */
  float *weights, *grads; /* flat buffers, or NULL */
#ifdef HAS_NCCL
  ncclComm_t comm;
  __typeof__(ncclAllReduce) *allreduce;
  __typeof__(ncclCommDestroy) *destroy;
#endif
} gpu_variant;

static void copy(void *to, const void *from, size_t bytes) {
  if (bytes > 0) CHECK_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, NULL));
}

static void synchronize(void) { CHECK_CUDA(cudaStreamSynchronize(NULL)); }

static void destroy(variant *base) {
  gpu_variant *self = (gpu_variant *)base;
  check(halay_optimizer_destroy(base->optimizer));
#ifdef HAS_NCCL
  if (self->comm) self->destroy(self->comm);
#endif
  free_on_gpu(self->source);
  free_on_gpu(self->weights);
  free_on_gpu(self->grads);
  free(self);
}

static void copy_model(variant *base) {
  const gpu_variant *self = (gpu_variant *)base;
  copy(self->grads, self->source, self->bytes);
  synchronize();
}

/* Until the caller changes `prepare`, each run starts from a new copy of `source` in `grads`. */
static gpu_variant *create_variant(const step_config *config, const char *key, const char *label,
                                   void (*run)(variant *)) {
  gpu_variant *self = allocate(1, sizeof *self);
  *self = (gpu_variant){.base = {key, label, copy_model, run, destroy, NULL},
                        .dtype = config->dtype,
                        .bytes = config->model.parameters * sizeof(float)};
  self->source = allocate_on_gpu(self->bytes);
  void *pinned = NULL;
  CHECK_CUDA(cudaHostAlloc(&pinned, self->bytes, cudaHostAllocDefault));
  fill(pinned, config->model.parameters, 0);
  copy(self->source, pinned, self->bytes);
  synchronize();
  CHECK_CUDA(cudaFreeHost(pinned));
  return self;
}

static void refill_tensors(const gpu_variant *self, void *(*memory_of)(const halay_param *)) {
  char *from = self->source;
  for (size_t i = 0; i < halay_optimizer_param_count(self->base.optimizer); i++) {
    const halay_param *param = halay_optimizer_param(self->base.optimizer, i);
    int64_t length = halay_param_length(param);
    check(halay_scale(halay_optimizer_context(self->base.optimizer),
                      (halay_array){memory_of(param), length, self->dtype},
                      (halay_array){from, length, HALAY_F32}, 1, NULL));
    from += (size_t)length * sizeof(float);
  }
  synchronize();
}

static void write_gradients(variant *base) {
  refill_tensors((gpu_variant *)base, halay_param_grad);
}

static void step(variant *self) {
  check(halay_step(self->optimizer, NULL));
  check(halay_synchronize(self->optimizer));
}

static variant *step_variant(const step_config *config) {
  gpu_variant *self = create_variant(config, "step", "Halay's step", step);
  self->base.prepare = write_gradients;
  if (config->adopts) {
    self->weights = allocate_on_gpu(self->bytes);
    self->grads = allocate_on_gpu(self->bytes);
  }
  self->base.optimizer = create_optimizer(config, config->context, self->weights, self->grads);
  refill_tensors(self, halay_param_data);
  return &self->base;
}

static variant *copy_variant(const step_config *config) {
  gpu_variant *self = create_variant(config, "memcpy", "device copy of the model", copy_model);
  self->grads = allocate_on_gpu(self->bytes);
  return &self->base;
}

#ifdef HAS_NCCL
static void check_nccl(const char *call, ncclResult_t result) {
  if (result != ncclSuccess)
    check(halay_fail(HALAY_ERROR_TRANSPORT, "%s failed with NCCL result %d", call, (int)result));
}

static void allreduce_model(variant *base) {
  const gpu_variant *self = (gpu_variant *)base;
  check_nccl("ncclAllReduce", self->allreduce(self->grads, self->grads, self->bytes / sizeof(float),
                                              ncclFloat32, ncclSum, self->comm, NULL));
  synchronize();
}

static void add_nccl_variant(const step_config *config, timing *times) {
  static const char library[] = "libnccl.so.2";
  if (strcmp(halay_transport_name(config->context), "nccl") != 0) return;
  gpu_variant *self = create_variant(config, "nccl", "bare ncclAllReduce", allreduce_model);
  self->grads = allocate_on_gpu(self->bytes);
  __typeof__(ncclGetUniqueId) *get_id = NULL;
  __typeof__(ncclCommInitRank) *init = NULL;
  load_function(library, "ncclGetUniqueId", &get_id);
  load_function(library, "ncclCommInitRank", &init);
  load_function(library, "ncclAllReduce", &self->allreduce);
  load_function(library, "ncclCommDestroy", &self->destroy);
  ncclUniqueId id = {0};
  if (halay_rank(config->context) == 0) check_nccl("ncclGetUniqueId", get_id(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  check_nccl("ncclCommInitRank",
             init(&self->comm, halay_size(config->context), id, halay_rank(config->context)));
  timing_add(times, &self->base);
}
#else
static void add_nccl_variant(const step_config *config, timing *times) {
  (void)times;
  if (halay_rank(config->context) == 0 && halay_size(config->context) > 1)
    printf("no bare ncclAllReduce: this halay-bench was built without nccl.h\n");
}
#endif

void add_gpu_variants(const step_config *config, timing *times) {
  timing_add(times, step_variant(config));
  if (config->no_baselines) return;
  timing_add(times, copy_variant(config));
  add_nccl_variant(config, times);
}

#else

/* This is never called, because halay_init rejects a GPU in a build without CUDA. */
void add_gpu_variants(const step_config *config, timing *times) {
  (void)config;
  (void)times;
}

#endif
