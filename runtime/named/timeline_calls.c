#include "collectives/comm/call_check.h"
#include "runtime/context.h"

#include <string.h>

static halay_status check_start(const halay_context *context, const char *path) {
  if (context->engine->timeline.is_on)
    return FAIL(HALAY_ERROR_ORDER, "halay_timeline_start: one is being recorded already");
  if (context->topology->rank != 0 || (path && path[0] && strlen(path) < VALUE_BYTES))
    return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "halay_timeline_start: the path must have 1 to %d bytes",
              VALUE_BYTES - 1);
}

static halay_status start(halay_context *context, const char *path) {
  TRY(check_call(context->comm, &(call_check){.call = "halay_timeline_start",
                                              .status = check_start(context, path)}));
  return timeline_start(&context->engine->timeline, context->comm, path ? path : "");
}

halay_status halay_timeline_start(halay_context *context, const char *path) {
  REQUIRE(context);
  RETURN_AS_EXCLUSIVE_CALL(context, start(context, path));
}

static halay_status stop(halay_context *context) {
  TRY(check_call(context->comm, &(call_check){.call = "halay_timeline_stop"}));
  return timeline_stop(&context->engine->timeline, context->comm, &context->settings.log);
}

halay_status halay_timeline_stop(halay_context *context) {
  REQUIRE(context);
  TRY(engine_begin_exclusive_call_without_deadline(context->engine, __func__));
  return engine_end_exclusive_call(context->engine, stop(context));
}
