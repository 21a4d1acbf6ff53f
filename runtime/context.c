#include "runtime/context.h"

#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/transport.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/checkpoint/checkpoints.h"
#include "runtime/outfeed/queue.h"
#include "runtime/sampler/usage.h"

#include <halay/device.h>
#include <stdio.h>
#include <stdlib.h>

/* A step is bound by memory, which this many threads saturate on any one socket. */
enum { MAX_DEFAULT_THREADS = 32 };

static void describe_settings(const void *argument, facts *out) {
  const settings *chosen = argument;
  facts_add(out, "device '%s'", device_names[chosen->device]);
  facts_add(out, "transport '%s'", transport_names[chosen->transport]);
  facts_add(out, "fusion_bytes %zu", chosen->fusion_bytes);
  facts_add(out, "replica_check %s", chosen->checks_replicas ? "on" : "off");
}

static void close_device(halay_context *context, gpu *card) {
  if (context->backend && !context->gpu) context->backend->destroy(context->backend);
  gpu_destroy(card);
}

static void use_gpu(halay_context *context, gpu *card) {
  if (context->backend) context->backend->destroy(context->backend);
  context->backend = card->kernels;
  context->gpu = card;
}

/* Collective. With "auto", leaves all ranks without a GPU unless all have one. */
static halay_status open_gpu(halay_context *context) {
  const settings *chosen = &context->settings;
  gpu *card = NULL;
  halay_status status =
      agree_on_outcome(context->set, gpu_create(context->set, chosen, chosen->gpu_index, &card));
  if (status == HALAY_OK) {
    use_gpu(context, card);
    gpu_attach(card);
    TRY(card->device->select(card->device));
    return gpu_connect(card);
  }
  char reason[ERROR_TEXT_BYTES];
  snprintf(reason, sizeof reason, "%s", halay_last_error());
  gpu_destroy(card);
  if (chosen->device == DEVICE_CUDA || status != HALAY_ERROR_UNSUPPORTED)
    return FAIL(status, "cannot use the device 'cuda': %s", reason);
  LOG_ONCE(context, HALAY_LOG_INFO, "using the CPU: %s", reason);
  return HALAY_OK;
}

static halay_status bind_gpu(halay_context *context, int index) {
  engine *owner = context->engine;
  if (!context->gpu && context->optimizers.count > 0)
    return FAIL(HALAY_ERROR_ORDER, "halay_bind_gpu: the context has an optimizer on the CPU");
  TRY(engine_bind_gpu(owner, index));
  int bound = owner->gpu->device->index;
  if (index >= 0 && index != bound)
    return FAIL(HALAY_ERROR_ORDER, "halay_bind_gpu: rank %d already uses GPU %d, so not GPU %d",
                context->layout->rank, bound, index);
  if (!context->gpu) use_gpu(context, owner->gpu);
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
  pthread_mutex_lock(&context->engine->drive);
  halay_status status = bind_gpu(context, index);
  pthread_mutex_unlock(&context->engine->drive);
  return status;
}

static halay_status start_locally(halay_context *context) {
  const settings *chosen = &context->settings;
  if (!context->gpu && chosen->device != DEVICE_DEFERRED && chosen->transport == TRANSPORT_NCCL)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the nccl transport needs GPUs, but the device is the CPU");
  if (!context->gpu) TRY(cpu_backend_create(chosen->kernels, chosen->threads, &context->backend));
  TRY(engine_create(context->set, chosen, context->gpu, &context->engine));
  context->engine->everyone->context = context;
  return HALAY_OK;
}

/* A rank whose settings are bad still comes here, so that the others learn why. */
static halay_status join_job(halay_context *context, halay_status settings_status) {
  settings *chosen = &context->settings;
  TRY(agree(context->set,
            &(proposal){.call = "halay_init",
                        .status = settings_status,
                        .describe = describe_settings,
                        .argument = chosen,
                        .flags = chosen->prints_summary,
                        .advice = "give every rank the same settings, as with mpirun -x"}));
  chosen->prints_summary = agreed_headers(context->set)[0].flags;
  TRY(set_survey(context->set));
  if (context->layout->local_rank == 0) settings_warn_of_misspelling(chosen);
  if (chosen->threads == 0)
    chosen->threads = (int)min_size((size_t)context->layout->core_share, MAX_DEFAULT_THREADS);
  if (chosen->device == DEVICE_CUDA || chosen->device == DEVICE_AUTO) TRY(open_gpu(context));
  TRY(agree_on_outcome(context->set, start_locally(context)));
  log_write(&chosen->log, HALAY_LOG_DEBUG,
            "rank %d of %d on %s: device %s, kernels %s, %d thread(s), transport %s, %s background "
            "thread",
            context->layout->rank, context->layout->size,
            set_host_name(context->set, context->layout->rank), halay_device_name(context),
            halay_kernels_name(context), chosen->threads, halay_transport_name(context),
            context->engine->may_have_thread ? "a" : "no");
  return timeline_start(&context->engine->timeline, context->set, chosen->timeline);
}

/* Unless the ranks are here together, whatever MPI or a GPU knows of must stay allocated. Returns
 * whether they still are at the end. */
static bool free_context(halay_context *context, bool together) {
  /* If the GPU was opened during halay_join, only the engine points to it. */
  gpu *card = context->engine ? context->engine->gpu : context->gpu;
  /* The process must not exit in the middle of an abort. */
  if (!together && card) watchdog_await_abort(card->watchdog);
  if (!together && !card) close_device(context, NULL);
  for (size_t i = 0; !together && i < context->optimizers.count; i++)
    checkpoints_abandon(context->optimizers.items[i]);
  if (!together) return false;
  list_clear(&context->optimizers, optimizer_free);
  list_clear(&context->outfeeds, outfeed_free);
  sampler_usage_detach_all(context);
  engine_destroy(context->engine);
  close_device(context, card);
  if (set_is_broken(context->set)) return false;
  set_destroy(context->set);
  free(context);
  return true;
}

halay_status halay_init(const halay_options *options, halay_context **context) {
  REQUIRE(context);
  *context = NULL;
  halay_options given;
  halay_status settings_status = sized_struct_read("halay_options", options, &given, sizeof given);
  /* Even that error may go only to the ranks that the caller meant. */
  if (settings_status != HALAY_OK)
    given = (halay_options){
        .mpi_comm = options->mpi_comm, .ranks = options->ranks, .rank_count = options->rank_count};
  halay_context *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("the context");
  made->settings = settings_defaults();
  if (settings_status == HALAY_OK) settings_status = settings_read(&given, &made->settings);
  halay_status status = set_create(&given, &made->settings, &made->set);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  made->layout = set_layout_of(made->set);
  status = join_job(made, settings_status);
  if (status == HALAY_OK)
    *context = made;
  else
    free_context(made, !set_is_broken(made->set));
  return status;
}

/* Creating an optimizer is not collective, so a rank may have fewer than rank 0. */
static halay_status finish_logs(halay_context *context) {
  const list *optimizers = &context->optimizers;
  TRY(agree(context->set,
            &(proposal){.call = "halay_shutdown", .weight = (double)optimizers->count}));
  halay_status status = HALAY_OK;
  for (size_t i = 0, count = (size_t)agreed_headers(context->set)[0].weight; i < count; i++) {
    halay_optimizer *own = i < optimizers->count ? optimizers->items[i] : NULL;
    status = first_failure(log_queue_finish(own ? &own->log_queue : &(log_queue){0}, context->set),
                           status);
  }
  return status;
}

/* Fails, and so tells the ranks that are still at work that this one has left. */
static halay_status refuse_turn(void *context) {
  return agree(((halay_context *)context)->set, &(proposal){.call = "halay_shutdown"});
}

/* `outcome` is how the last steps, checkpoints and logs ended. A failure there does not keep the
 * ranks from leaving together, and the latest one counts, since the error text is that one's. */
static halay_status leave(halay_context *context, halay_status *outcome) {
  engine *owner = context->engine;
  for (size_t i = 0; i < owner->teams.count; i++)
    TRY(engine_stand_by(owner, owner->teams.items[i], LEFT, "halay_shutdown", refuse_turn,
                        context));
  engine_stop(owner);
  this_thread()->call = "halay_shutdown";
  /* All ranks have finished, and a deadline could only cut off the files that they are writing. */
  this_thread()->has_no_deadline = true;
  if (owner->gpu) TRY(gpu_drain(owner->gpu));
  if (context->settings.prints_summary)
    TRY(journal_write_summary(&owner->journal, context->set, &context->settings.log));
  *outcome = timeline_stop(&owner->timeline, context->set, &context->settings.log);
  if (owner->unwatched_status != HALAY_OK)
    *outcome = FAIL(owner->unwatched_status, "%s", owner->unwatched_error);
  *outcome = first_failure(finish_logs(context), *outcome);
  for (size_t i = 0; i < context->optimizers.count; i++)
    *outcome = first_failure(optimizer_finish(context->optimizers.items[i]), *outcome);
  return agree(context->set, &(proposal){.call = "halay_shutdown"});
}

halay_status halay_shutdown(halay_context *context) {
  if (!context) return HALAY_OK;
  halay_status outcome = HALAY_OK;
  halay_status status = leave(context, &outcome);
  this_thread()->has_no_deadline = false;
  engine_stop(context->engine);
  bool is_freed = free_context(context, status == HALAY_OK);
  if (is_freed) return outcome;
  return status != HALAY_OK ? status : set_repeat_fault(context->set);
}

halay_status context_begin_call(halay_context *context, const char *call) {
  this_thread()->call = call;
  return set_check(context->set);
}

halay_status context_check_root(const halay_context *context, int root) {
  if (root >= 0 && root < context->layout->size) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "the root is %d, but the ranks are 0 to %d", root,
              context->layout->size - 1);
}
