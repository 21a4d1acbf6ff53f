/* On GPUs: Halay's step, a copy of the model, and a bare ncclAllReduce of it. */
#include "bench/contender.h"

#include "cli/outcome.h"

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

typedef struct gpu_runner {
  contender base;
  halay_dtype dtype;
  size_t bytes;
  char *fresh;            /* ordinary numbers, to refill from */
  float *weights, *grads; /* flat, unless the optimizer owns them */
#ifdef HAS_NCCL
  ncclComm_t comm;
  __typeof__(ncclAllReduce) *allreduce;
  __typeof__(ncclCommDestroy) *destroy;
#endif
} gpu_runner;

static void copy(void *to, const void *from, size_t bytes) {
  if (bytes > 0) CHECK_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, NULL));
}

static void finish(void) { CHECK_CUDA(cudaStreamSynchronize(NULL)); }

static void destroy(contender *base) {
  gpu_runner *self = (gpu_runner *)base;
  check(halay_optimizer_destroy(base->optimizer));
#ifdef HAS_NCCL
  if (self->comm) self->destroy(self->comm);
#endif
  free_on_gpu(self->fresh);
  free_on_gpu(self->weights);
  free_on_gpu(self->grads);
  free(self);
}

static gpu_runner *make_runner(const trial *what, contender base) {
  gpu_runner *self = allocate(1, sizeof *self);
  *self = (gpu_runner){
      .base = base, .dtype = what->dtype, .bytes = what->model.parameters * sizeof(float)};
  self->base.destroy = destroy;
  self->fresh = allocate_on_gpu(self->bytes);
  void *pinned = NULL;
  CHECK_CUDA(cudaHostAlloc(&pinned, self->bytes, cudaHostAllocDefault));
  fill(pinned, what->model.parameters, 0);
  copy(self->fresh, pinned, self->bytes);
  finish();
  CHECK_CUDA(cudaFreeHost(pinned));
  return self;
}

static void refill_tensors(const gpu_runner *self, void *(*memory_of)(const halay_param *)) {
  char *from = self->fresh;
  for (size_t i = 0; i < halay_optimizer_param_count(self->base.optimizer); i++) {
    const halay_param *param = halay_optimizer_param(self->base.optimizer, i);
    int64_t length = halay_param_length(param);
    check(halay_scale(halay_optimizer_context(self->base.optimizer),
                      (halay_array){memory_of(param), length, self->dtype},
                      (halay_array){from, length, HALAY_F32}, 1, NULL));
    from += (size_t)length * sizeof(float);
  }
  finish();
}

static void write_gradients(contender *base) {
  refill_tensors((gpu_runner *)base, halay_param_grad);
}

static void step(contender *self) {
  check(halay_step(self->optimizer, NULL));
  check(halay_synchronize(self->optimizer));
}

static contender *step_contender(const trial *what) {
  gpu_runner *self = make_runner(
      what,
      (contender){.key = "step", .label = "Halay's step", .prepare = write_gradients, .run = step});
  if (what->adopts) {
    self->weights = allocate_on_gpu(self->bytes);
    self->grads = allocate_on_gpu(self->bytes);
  }
  self->base.optimizer = trial_optimizer(what, what->context, self->weights, self->grads);
  refill_tensors(self, halay_param_data);
  return &self->base;
}

static void copy_model(contender *base) {
  const gpu_runner *self = (gpu_runner *)base;
  copy(self->grads, self->fresh, self->bytes);
  finish();
}

static contender *copy_contender(const trial *what) {
  gpu_runner *self = make_runner(what, (contender){.key = "memcpy",
                                                   .label = "device copy of the model",
                                                   .prepare = copy_model,
                                                   .run = copy_model});
  self->grads = allocate_on_gpu(self->bytes);
  return &self->base;
}

#ifdef HAS_NCCL
static void check_nccl(const char *call, ncclResult_t result) {
  if (result != ncclSuccess)
    check(halay_fail(HALAY_ERROR_TRANSPORT, "%s failed with NCCL result %d", call, (int)result));
}

static void allreduce_model(contender *base) {
  const gpu_runner *self = (gpu_runner *)base;
  check_nccl("ncclAllReduce", self->allreduce(self->grads, self->grads, self->bytes / sizeof(float),
                                              ncclFloat32, ncclSum, self->comm, NULL));
  finish();
}

static contender *allreduce_contender(const trial *what) {
  static const char library[] = "libnccl.so.2";
  if (strcmp(halay_transport_name(what->context), "nccl") != 0) return NULL;
  gpu_runner *self = make_runner(what, (contender){.key = "nccl",
                                                   .label = "bare ncclAllReduce",
                                                   .prepare = copy_model,
                                                   .run = allreduce_model});
  self->grads = allocate_on_gpu(self->bytes);
  __typeof__(ncclGetUniqueId) *get_id = NULL;
  __typeof__(ncclCommInitRank) *init = NULL;
  load_function(library, "ncclGetUniqueId", &get_id);
  load_function(library, "ncclCommInitRank", &init);
  load_function(library, "ncclAllReduce", &self->allreduce);
  load_function(library, "ncclCommDestroy", &self->destroy);
  ncclUniqueId id = {0};
  if (halay_rank(what->context) == 0) check_nccl("ncclGetUniqueId", get_id(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  check_nccl("ncclCommInitRank",
             init(&self->comm, halay_size(what->context), id, halay_rank(what->context)));
  return &self->base;
}
#else
static contender *allreduce_contender(const trial *what) {
  if (halay_rank(what->context) == 0 && halay_size(what->context) > 1)
    printf("no bare ncclAllReduce: this halay-bench was built without nccl.h\n");
  return NULL;
}
#endif

const contender_maker gpu_contenders[] = {step_contender, copy_contender, allreduce_contender,
                                          NULL};

#else

/* Without the toolkit, halay_init has already refused the GPU. */
const contender_maker gpu_contenders[] = {NULL};

#endif
