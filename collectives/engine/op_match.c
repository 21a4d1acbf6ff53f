/* Whether a name can run, and if it never can, why. */
#include "collectives/engine/op_table.h"

#include <stdio.h>
#include <string.h>

enum { SPEC_TEXT_BYTES = 640 };

static bool is_same_spec(const void *a, const void *b) {
  return memcmp(a, b, sizeof(op_spec)) == 0;
}

static halay_status explain_difference(const op_table *self, const op_table_entry *entry) {
  const submission *sides[] = {&entry->expected, &entry->conflicting};
  if (sides[0]->rank > sides[1]->rank) {
    sides[0] = &entry->conflicting;
    sides[1] = &entry->expected;
  }
  bool is_other_count = sides[0]->count != sides[1]->count;
  size_t part = 0;
  while (!is_other_count && is_same_spec(&sides[0]->specs[part], &sides[1]->specs[part])) part++;
  char texts[2][SPEC_TEXT_BYTES];
  char within[64] = "";
  for (int side = 0; side < 2; side++)
    if (is_other_count)
      snprintf(texts[side], SPEC_TEXT_BYTES, "a group of %zu", sides[side]->count);
    else
      describe_spec(&sides[side]->specs[part], self->members, texts[side], SPEC_TEXT_BYTES);
  if (!is_other_count && sides[0]->count > 1)
    snprintf(within, sizeof within, ", operation %zu of the group", part);
  return FAIL(HALAY_ERROR_MISMATCH, "'%s'%s: rank %d has %s, but rank %d has %s", entry->key.name,
              within, self->members[sides[0]->rank], texts[0], self->members[sides[1]->rank],
              texts[1]);
}

/* Zeros are no stand-in for a least, a greatest or a product, nor for data to be moved. */
static bool can_do_without_joined(const op_table_entry *entry) {
  for (const op_spec *spec = entry->expected.specs;
       spec < entry->expected.specs + entry->expected.count; spec++)
    if (spec->kind != HALAY_BARRIER &&
        (spec->kind != HALAY_ALLREDUCE || spec->reduction > HALAY_AVERAGE))
      return false;
  return true;
}

static halay_status explain_inactive_member(const op_table *self, const op_table_entry *entry,
                                            int rank) {
  char what[ERROR_TEXT_BYTES / 2];
  describe_operation(kind_of(entry), entry->key.name, what, sizeof what);
  if (self->member_states[rank] == MEMBER_LEFT)
    return FAIL(HALAY_ERROR_MISMATCH, "%s needs rank %d, which has left: it is in halay_shutdown%s",
                what, self->members[rank],
                comm_is_global(self->comm) ? "" : " or halay_process_set_remove");
  return FAIL(HALAY_ERROR_MISMATCH,
              "%s needs rank %d, which has joined, and so takes part only in sums, averages, "
              "barriers and steps",
              what, self->members[rank]);
}

/* A difference is reported only once every rank has submitted the name. A late one would otherwise
 * start it afresh, and wait for ever. */
halay_status op_match(const op_table *self, const op_table_entry *entry, bool *is_ready) {
  int ranks = comm_topology_of(self->comm)->size;
  int inactive = 0;
  *is_ready = false;
  for (int rank = 0; rank < ranks && self->joined + self->left > 0 && kind_of(entry) != OP_TASK;
       rank++) {
    if (self->member_states[rank] == MEMBER_ACTIVE || has_submitted(entry, rank)) continue;
    inactive++;
    bool may_lack_it = kind_of(entry) == OP_EXCLUSIVE_CALL ||
                       (self->member_states[rank] == MEMBER_JOINED && can_do_without_joined(entry));
    if (!may_lack_it) return explain_inactive_member(self, entry, rank);
  }
  if (entry->submitters + inactive < ranks) return HALAY_OK;
  *is_ready = entry->conflicting.count == 0;
  return *is_ready ? HALAY_OK : explain_difference(self, entry);
}
