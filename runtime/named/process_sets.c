/* Adding and removing process sets. Ranks that are no members keep an empty one, so that all agree
 * on which there are. */
#include "collectives/comm/call_check.h"
#include "runtime/context.h"

#include <stdlib.h>
#include <string.h>

typedef struct roster {
  int *ranks;
  size_t count;
} roster;

static int compare_ranks(const void *a, const void *b) {
  return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

static halay_status read_roster(const halay_context *context, const int *ranks, size_t count,
                                roster *result) {
  static const char call[] = "halay_process_set_add";
  int size = context->layout->size;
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
  return list_reserve(&context->engine->teams);
}

static void describe_roster(const void *argument, facts *out) {
  const roster *members = argument;
  for (size_t i = 0; i < members->count; i++) facts_add(out, "member %d", members->ranks[i]);
}

static halay_status add(halay_context *context, const int *ranks, size_t count,
                        halay_process_set **set) {
  engine *owner = context->engine;
  roster members = {0};
  process_set *subset = NULL;
  team *made = NULL;
  halay_status status = set ? read_roster(context, ranks, count, &members)
                            : FAIL(HALAY_ERROR_ARGUMENT, "halay_process_set_add: 'set' is NULL");
  status = agree(context->set, &(proposal){.call = "halay_process_set_add",
                                           .status = status,
                                           .describe = describe_roster,
                                           .argument = &members});
  if (status == HALAY_OK)
    status = set_create_subset(context->set, members.ranks, (int)count, &subset);
  if (status != HALAY_OK) {
    set_free(context->set, members.ranks);
    return status;
  }
  status =
      agree_on_outcome(context->set, team_create(owner, subset, members.ranks, (int)count, &made));
  if (status != HALAY_OK && !set_is_broken(context->set)) team_free(made);
  TRY(status);
  made->context = context;
  made->number = ++owner->teams_created;
  *set = made;
  return list_append(&owner->teams, made);
}

halay_status halay_process_set_add(halay_context *context, const int *ranks, size_t count,
                                   halay_process_set **set) {
  if (set) *set = NULL;
  REQUIRE(context);
  RETURN_IN_TURN(context, add(context, ranks, count, set));
}

static void describe_number(const void *argument, facts *out) {
  facts_add(out, "process set %u, counting in the order they were added",
            ((const team *)argument)->number);
}

static halay_status agree_to_remove(team *set) {
  return agree(set->context->set, &(proposal){.call = "halay_process_set_remove",
                                              .describe = describe_number,
                                              .argument = set});
}

static halay_status remove_closed(team *set) {
  TRY(agree_to_remove(set));
  process_set *whole = set->context->set;
  list_remove(&set->engine->teams, set);
  team_free(set);
  return set_check(whole);
}

halay_status halay_process_set_remove(halay_process_set *set) {
  REQUIRE(set);
  halay_context *context = set->context;
  TRY(engine_begin_turn_without_deadline(context->engine, __func__));
  TRY(engine_end_turn(context->engine, agree_to_remove(set)));
  TRY(engine_stand_by(context->engine, set, LEFT, __func__, NULL, NULL));
  RETURN_IN_TURN(context, remove_closed(set));
}

int halay_process_set_rank(const halay_process_set *set) {
  REQUIRE_OR(set, -1);
  return set->rank;
}

int halay_process_set_size(const halay_process_set *set) {
  REQUIRE_OR(set, -1);
  return set->size;
}
