#include "runtime/context.h"

#include "collectives/agreement.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/optimizer.h"

#include <stdlib.h>

/* A step is bound by memory, which this many threads saturate on any one socket. */
enum { MAX_DEFAULT_THREADS = 32 };

static void describe_transport(const void *argument, facts *out) {
  const settings *chosen = argument;
  facts_add(out, "transport '%s'", transport_names[chosen->transport]);
}

/* A rank whose settings are bad still comes here, so that the others learn why. */
static halay_status join_job(halay_context *context, halay_status settings_status) {
  settings *chosen = &context->settings;
  TRY(agree(context->set, &(proposal){.call = "halay_init",
                                      .status = settings_status,
                                      .describe = describe_transport,
                                      .argument = chosen,
                                      .advice = "give every rank the same HALAY_TRANSPORT"}));
  TRY(set_survey(context->set));
  if (chosen->threads == 0)
    chosen->threads = (int)min_size((size_t)context->layout->core_share, MAX_DEFAULT_THREADS);
  halay_status status = transports_init(&context->transports, context->set, chosen);
  if (status == HALAY_OK)
    status = cpu_backend_create(chosen->kernels, chosen->threads, &context->backend);
  return agree_on_outcome(context->set, status);
}

/* Unless the ranks are here together, whatever MPI knows of must stay allocated. */
static void free_context(halay_context *context, bool together) {
  if (together) list_clear(&context->optimizers, optimizer_free);
  if (context->backend) context->backend->destroy(context->backend);
  if (!together) return;
  transports_destroy(&context->transports);
  set_destroy(context->set);
  free(context);
}

halay_status halay_init(const halay_options *options, halay_context **context) {
  REQUIRE(context);
  *context = NULL;
  halay_options given;
  halay_status settings_status = sized_struct_read("halay_options", options, &given, sizeof given);
  /* Even that error may go only to the ranks that the caller meant. */
  if (settings_status != HALAY_OK) given.mpi_comm = options->mpi_comm;
  halay_context *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("the context");
  made->settings = settings_defaults();
  if (settings_status == HALAY_OK) settings_status = settings_read(&given, &made->settings);
  halay_status status = set_create(given.mpi_comm, made->settings.timeout_seconds, &made->set);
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

halay_status halay_shutdown(halay_context *context) {
  if (!context) return HALAY_OK;
  /* Each round that fails has told the ranks that are still at work that this one has left. */
  halay_status status = HALAY_ERROR_MISMATCH;
  while (status == HALAY_ERROR_MISMATCH)
    status = agree(context->set, &(proposal){.call = __func__});
  free_context(context, status == HALAY_OK);
  return status;
}

halay_status context_check_root(const halay_context *context, int root) {
  if (root >= 0 && root < context->layout->size) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "the root is %d, but the ranks are 0 to %d", root,
              context->layout->size - 1);
}

int halay_rank(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->layout->rank;
}

int halay_size(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->layout->size;
}

int halay_local_rank(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->layout->local_rank;
}

int halay_local_size(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->layout->local_size;
}

int halay_host_count(const halay_context *context) {
  REQUIRE_OR(context, -1);
  return context->layout->host_count;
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
  return transports_name(&context->transports);
}
