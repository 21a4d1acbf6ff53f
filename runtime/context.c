#include "runtime/context.h"

#include "collectives/mpi/lifetime.h"

#include <halay/device.h>

halay_status context_begin_call(halay_context *context, const char *call) {
  this_thread()->call = call;
  return comm_check(context->comm);
}

halay_status context_check_root(const halay_context *context, int root) {
  if (root >= 0 && root < context->topology->size) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "the root is %d, but the ranks are 0 to %d", root,
              context->topology->size - 1);
}

int halay_rank(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->topology->rank;
}

int halay_size(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->topology->size;
}

int halay_local_rank(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->topology->local_rank;
}

int halay_local_size(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->topology->local_size;
}

int halay_host_count(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->topology->host_count;
}

static int count_counterparts(const comm_topology *topology, int end) {
  int count = 0;
  for (int rank = 0; rank < end; rank++)
    count += topology->local_ranks[rank] == topology->local_rank;
  return count;
}

int halay_cross_rank(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return count_counterparts(context->topology, context->topology->rank);
}

int halay_cross_size(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return count_counterparts(context->topology, context->topology->size);
}

bool halay_allows_threads(const halay_context *context) {
  REQUIRE_OR(context, false);
  return mpi_allows_threads();
}

const char *halay_mpi_version(const halay_context *context) {
  REQUIRE_OR(context, NULL);
  return mpi_version();
}

int halay_thread_count(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->settings.threads;
}

const char *halay_kernels_name(const halay_context *context) {
  REQUIRE_OR(context, NULL);
  return context->backend->name;
}

const char *halay_transport_name(const halay_context *context) {
  REQUIRE_OR(context, NULL);
  if (!context->gpu) return transports_name(context_transports(context));
  return context->gpu->transport ? transport_names[context->gpu->transport->kind] : "none";
}

bool halay_has_cuda(void) { return gpu_device_is_built; }

const char *halay_device_name(const halay_context *context) {
  REQUIRE_OR(context, NULL);
  return context->gpu ? context->gpu->device->model : device_names[DEVICE_CPU];
}

int halay_gpu_index(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->gpu ? context->gpu->device->index : -1;
}

bool context_device_holds(const halay_context *context, const void *memory) {
  return !context->gpu || context->gpu->device->holds(context->gpu->device, memory);
}
