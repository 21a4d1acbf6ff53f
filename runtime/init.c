/* Starting a context on its device, and shutting it down. */
#include "collectives/comm/call_check.h"
#include "collectives/comm/setup.h"
#include "collectives/engine/progress.h"
#include "collectives/transport/gpu/connect.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/checkpoint/checkpoints.h"
#include "runtime/optimizer_lifetime.h"
#include "runtime/outfeed/queue.h"
#include "runtime/sampler/usage.h"

#include <halay/device.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A step is bound by memory, which this many threads saturate on any one socket. */
enum { MAX_DEFAULT_THREADS = 32 };

static void describe_settings(const void *argument, mismatch_details *out) {
  const settings *chosen = argument;
  details_add(out, "device '%s'", device_names[chosen->device]);
  details_add(out, "transport '%s'", transport_names[chosen->transport]);
  details_add(out, "fusion_bytes %zu", chosen->fusion_bytes);
  details_add(out, "replica_check %s", chosen->checks_replicas ? "on" : "off");
}

static void close_device(halay_context *context, gpu_context *gpu) {
  if (context->backend && !context->gpu) context->backend->destroy(context->backend);
  gpu_destroy(gpu);
}

static void use_gpu(halay_context *context, gpu_context *gpu) {
  if (context->backend) context->backend->destroy(context->backend);
  context->backend = gpu->kernels;
  context->gpu = gpu;
}

/* Collective. With the device "auto", no rank uses a GPU unless every rank has one. */
static halay_status open_gpu(halay_context *context) {
  const settings *chosen = &context->settings;
  gpu_context *gpu = NULL;
  halay_status status =
      share_status(context->comm, gpu_create(context->comm, chosen, chosen->gpu_index, &gpu));
  if (status == HALAY_OK) {
    use_gpu(context, gpu);
    gpu_attach(gpu);
    TRY(gpu->device->select(gpu->device));
    return gpu_connect(gpu);
  }
  char reason[ERROR_TEXT_BYTES];
  snprintf(reason, sizeof reason, "%s", halay_last_error());
  gpu_destroy(gpu);
  if (chosen->device == DEVICE_CUDA || status != HALAY_ERROR_UNSUPPORTED)
    return FAIL(status, "cannot use the device 'cuda': %s", reason);
  LOG_ONCE(context, HALAY_LOG_INFO, "using the CPU: %s", reason);
  return HALAY_OK;
}

static halay_status bind_gpu(halay_context *context, int index) {
  op_engine *engine = context->engine;
  if (!context->gpu && context->optimizers.count > 0)
    return FAIL(HALAY_ERROR_ORDER, "halay_bind_gpu: the context has an optimizer on the CPU");
  TRY(engine_bind_gpu(engine, index));
  int bound = engine->gpu->device->index;
  if (index >= 0 && index != bound)
    return FAIL(HALAY_ERROR_ORDER, "halay_bind_gpu: rank %d already uses GPU %d, so not GPU %d",
                context->topology->rank, bound, index);
  if (!context->gpu) use_gpu(context, engine->gpu);
  return HALAY_OK;
}

halay_status halay_bind_gpu(halay_context *context, int index) {
  REQUIRE(context);
  TRY(context_begin_call(context, __func__));
  TRY(handle_check_may_wait(NULL, __func__));
  if (index < -1)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the index is %d, but must be -1 or more", __func__,
                index);
  if (!context->gpu && context->settings.device != DEVICE_DEFERRED)
    return FAIL(HALAY_ERROR_ORDER, "%s: the context's device is not 'deferred'", __func__);
  pthread_mutex_lock(&context->engine->progress_lock);
  halay_status status = bind_gpu(context, index);
  pthread_mutex_unlock(&context->engine->progress_lock);
  return status;
}

static halay_status start_locally(halay_context *context) {
  const settings *chosen = &context->settings;
  if (!context->gpu && chosen->device != DEVICE_DEFERRED && chosen->transport == TRANSPORT_NCCL)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the nccl transport needs GPUs, but the device is the CPU");
  if (!context->gpu) TRY(cpu_backend_create(chosen->kernels, chosen->threads, &context->backend));
  TRY(engine_create(context->comm, chosen, context->gpu, &context->engine));
  context->engine->global_set->context = context;
  return HALAY_OK;
}

/* A rank whose settings are bad still comes here, so that the others learn why. */
static halay_status connect_ranks(halay_context *context, halay_status settings_status) {
  settings *chosen = &context->settings;
  TRY(check_call(context->comm,
                 &(call_check){.call = "halay_init",
                               .status = settings_status,
                               .describe = describe_settings,
                               .argument = chosen,
                               .flags = chosen->prints_summary,
                               .advice = "give every rank the same settings, as with mpirun -x"}));
  chosen->prints_summary = call_headers(context->comm)[0].flags;
  TRY(comm_discover_topology(context->comm));
  if (context->topology->local_rank == 0) settings_warn_of_misspelling(chosen);
  if (chosen->threads == 0)
    chosen->threads = (int)min_size((size_t)context->topology->core_share, MAX_DEFAULT_THREADS);
  if (chosen->device == DEVICE_CUDA || chosen->device == DEVICE_AUTO) TRY(open_gpu(context));
  TRY(share_status(context->comm, start_locally(context)));
  log_write(&chosen->log, HALAY_LOG_DEBUG,
            "rank %d of %d on %s: device %s, kernels %s, %d thread(s), transport %s, %s background "
            "thread",
            context->topology->rank, context->topology->size,
            comm_host_name(context->comm, context->topology->rank), halay_device_name(context),
            halay_kernels_name(context), chosen->threads, halay_transport_name(context),
            context->engine->may_have_thread ? "a" : "no");
  return timeline_start(&context->engine->timeline, context->comm, chosen->timeline);
}

/* `is_orderly` says that all ranks are making this call. Otherwise memory that MPI or a GPU may
 * still write to stays allocated. Returns whether everything was freed. */
static bool free_context(halay_context *context, bool is_orderly) {
  /* If the GPU was opened during halay_join, only the engine points to it. */
  gpu_context *gpu = context->engine ? context->engine->gpu : context->gpu;
  /* The process must not exit in the middle of an abort. */
  if (!is_orderly && gpu) watchdog_await_abort(gpu->watchdog);
  if (!is_orderly && !gpu) close_device(context, NULL);
  for (size_t i = 0; !is_orderly && i < context->optimizers.count; i++)
    checkpoints_unlock(((halay_optimizer *)context->optimizers.items[i])->checkpoints);
  if (!is_orderly) return false;
  list_clear(&context->optimizers, optimizer_free);
  list_clear(&context->outfeeds, outfeed_free);
  sampler_usage_detach_all(context);
  local_comm_free(&context->local, gpu);
  engine_destroy(context->engine);
  close_device(context, gpu);
  if (comm_is_broken(context->comm)) return false;
  comm_destroy(context->comm);
  free(context);
  return true;
}

halay_status halay_init(const halay_options *options, halay_context **context) {
  REQUIRE(context);
  *context = NULL;
  halay_options given;
  halay_status settings_status = sized_struct_read("halay_options", options, &given, sizeof given);
  /* Even an error in the options must reach only the ranks that the caller selected. */
  if (settings_status != HALAY_OK)
    given = (halay_options){
        .mpi_comm = options->mpi_comm, .ranks = options->ranks, .rank_count = options->rank_count};
  halay_context *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("the context");
  made->settings = settings_defaults();
  if (settings_status == HALAY_OK) settings_status = settings_read(&given, &made->settings);
  halay_status status = comm_create(&given, &made->settings, &made->comm);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  made->topology = comm_topology_of(made->comm);
  status = connect_ranks(made, settings_status);
  if (status == HALAY_OK)
    *context = made;
  else
    free_context(made, !comm_is_broken(made->comm));
  return status;
}

/* Creating an optimizer is not collective, so a rank may have fewer than rank 0. */
static halay_status finish_logs(halay_context *context) {
  const list *optimizers = &context->optimizers;
  TRY(check_call(context->comm,
                 &(call_check){.call = "halay_shutdown", .number = optimizers->count}));
  halay_status status = HALAY_OK;
  for (size_t i = 0, count = call_headers(context->comm)[0].number; i < count; i++) {
    halay_optimizer *own = i < optimizers->count ? optimizers->items[i] : NULL;
    status = first_failure(log_queue_finish(own ? &own->log_queue : &(log_queue){0}, context->comm),
                           status);
  }
  return status;
}

/* The call check fails, which tells ranks that are still training that this one has left. */
static halay_status refuse_call(void *context) {
  return check_call(((halay_context *)context)->comm, &(call_check){.call = "halay_shutdown"});
}

/* `outcome` receives any failure of the last steps, checkpoints and logs. Such a failure does not
 * stop the ranks from shutting down together. The latest one is kept, since the error text is its
 * own. */
static halay_status leave(halay_context *context, halay_status *outcome) {
  op_engine *engine = context->engine;
  for (size_t i = 0; i < engine->process_sets.count; i++)
    TRY(engine_join_or_leave(engine, engine->process_sets.items[i], MEMBER_LEFT, "halay_shutdown",
                             refuse_call, context));
  engine_stop(engine);
  this_thread()->call = "halay_shutdown";
  /* All ranks have finished, and a deadline could only cut off the files that they are writing. */
  this_thread()->has_no_deadline = true;
  if (engine->gpu) TRY(gpu_drain(engine->gpu));
  if (context->settings.prints_summary)
    TRY(op_history_write_summary(&engine->op_history, context->comm, &context->settings.log));
  *outcome = timeline_stop(&engine->timeline, context->comm, &context->settings.log);
  if (engine->unreported_status != HALAY_OK)
    *outcome = FAIL(engine->unreported_status, "%s", engine->unreported_error);
  *outcome = first_failure(finish_logs(context), *outcome);
  for (size_t i = 0; i < context->optimizers.count; i++)
    *outcome = first_failure(optimizer_finish(context->optimizers.items[i]), *outcome);
  return check_call(context->comm, &(call_check){.call = "halay_shutdown"});
}

halay_status halay_shutdown(halay_context *context) {
  if (!context) return HALAY_OK;
  halay_status outcome = HALAY_OK;
  halay_status status = leave(context, &outcome);
  this_thread()->has_no_deadline = false;
  engine_stop(context->engine);
  bool is_freed = free_context(context, status == HALAY_OK);
  if (is_freed) return outcome;
  return status != HALAY_OK ? status : comm_repeat_fault(context->comm);
}

/* glibc lets an exit handler call exit. It then runs the remaining handlers with the new status. */
static void shut_down_if_successful(int exit_status, void *argument) {
  halay_context *context = argument;
  if (exit_status != EXIT_SUCCESS || getpid() != context->exiting_process) return;
  logger log = context->settings.log;
  if (halay_shutdown(context) == HALAY_OK) return;
  log_write(&log, HALAY_LOG_ERROR, "%s", halay_last_error());
  exit(EXIT_FAILURE);
}

halay_status halay_shutdown_at_exit(halay_context *context) {
  REQUIRE(context);
  if (context->exiting_process) return HALAY_OK;
  if (on_exit(shut_down_if_successful, context) != 0) return OUT_OF_MEMORY("an exit handler");
  context->exiting_process = getpid();
  /* An interpreter that has ended can no longer run the function. */
  context->settings.should_cancel = NULL;
  return HALAY_OK;
}
