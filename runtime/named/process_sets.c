/* Adding and removing process sets. A rank that is no member keeps an empty one, so that all ranks
 * agree on which process sets exist. */
#include "collectives/comm/call_check.h"
#include "collectives/comm/setup.h"
#include "runtime/context.h"

#include <stdlib.h>
#include <string.h>

typedef struct member_list {
  int *ranks;
  size_t count;
} member_list;

static int compare_ranks(const void *a, const void *b) {
  return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

static halay_status read_members(const halay_context *context, const int *ranks, size_t count,
                                 member_list *result) {
  static const char call[] = "halay_process_set_add";
  int size = context->topology->size;
  if (count == 0 || count > (size_t)size)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the count is %zu, but must be 1 to %d", call, count,
                size);
  REQUIRE_IN(call, ranks);
  int *sorted = result->ranks = malloc(count * sizeof *sorted);
  if (!sorted) return OUT_OF_MEMORY("a process set");
  qsort(memcpy(sorted, ranks, count * sizeof *sorted), count, sizeof *sorted, compare_ranks);
  result->count = count;
  for (size_t i = 0; i < count; i++) {
    if (sorted[i] < 0 || sorted[i] >= size)
      return FAIL(HALAY_ERROR_ARGUMENT, "%s: there is no rank %d; the ranks are 0 to %d", call,
                  sorted[i], size - 1);
    if (i > 0 && sorted[i] == sorted[i - 1])
      return FAIL(HALAY_ERROR_ARGUMENT, "%s: rank %d is listed twice", call, sorted[i]);
  }
  return list_reserve(&context->engine->process_sets);
}

static void describe_members(const void *argument, mismatch_details *out) {
  const member_list *members = argument;
  for (size_t i = 0; i < members->count; i++) details_add(out, "member %d", members->ranks[i]);
}

static halay_status add(halay_context *context, const int *ranks, size_t count,
                        halay_process_set **set) {
  op_engine *engine = context->engine;
  member_list members = {0};
  communicator *subset = NULL;
  process_set *made = NULL;
  halay_status status = set ? read_members(context, ranks, count, &members)
                            : FAIL(HALAY_ERROR_ARGUMENT, "halay_process_set_add: 'set' is NULL");
  status = check_call(context->comm, &(call_check){.call = "halay_process_set_add",
                                                   .status = status,
                                                   .describe = describe_members,
                                                   .argument = &members});
  if (status == HALAY_OK)
    status = comm_create_subset(context->comm, members.ranks, (int)count, &subset);
  comm_free_buffer(context->comm, members.ranks);
  TRY(status);
  status = share_status(context->comm, process_set_create(engine, subset, (int)count, &made));
  if (status != HALAY_OK && !comm_is_broken(context->comm)) process_set_free(made);
  TRY(status);
  made->context = context;
  made->number = ++engine->process_sets_created;
  *set = made;
  return list_append(&engine->process_sets, made);
}

halay_status halay_process_set_add(halay_context *context, const int *ranks, size_t count,
                                   halay_process_set **set) {
  if (set) *set = NULL;
  REQUIRE(context);
  RETURN_AS_EXCLUSIVE_CALL(context, add(context, ranks, count, set));
}

static void describe_number(const void *argument, mismatch_details *out) {
  details_add(out, "process set %u, counting in the order they were added",
              ((const process_set *)argument)->number);
}

static halay_status check_remove_call(process_set *set) {
  return check_call(set->context->comm, &(call_check){.call = "halay_process_set_remove",
                                                      .describe = describe_number,
                                                      .argument = set});
}

static halay_status remove_closed(process_set *set) {
  TRY(check_remove_call(set));
  communicator *global = set->context->comm;
  list_remove(&set->engine->process_sets, set);
  process_set_free(set);
  return comm_check(global);
}

halay_status halay_process_set_remove(halay_process_set *set) {
  REQUIRE(set);
  halay_context *context = set->context;
  TRY(engine_begin_exclusive_call_without_deadline(context->engine, __func__));
  TRY(engine_end_exclusive_call(context->engine, check_remove_call(set)));
  TRY(engine_join_or_leave(context->engine, set, MEMBER_LEFT, __func__, NULL, NULL));
  RETURN_AS_EXCLUSIVE_CALL(context, remove_closed(set));
}

int halay_process_set_rank(const halay_process_set *set) {
  REQUIRE_OR(set, -1);
  return set->rank;
}

int halay_process_set_size(const halay_process_set *set) {
  REQUIRE_OR(set, -1);
  return set->size;
}
