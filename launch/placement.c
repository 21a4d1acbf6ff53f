/* Which host runs how many ranks. */
#include "cli/outcome.h"
#include "launch/member.h"
#include "launch/mpirun.h"

#include <string.h>
#include <unistd.h>

static int slots_of(const member *one) {
  if (one->state == GONE) return 0;
  if (one->host->slots != SLOTS_UNSTATED) return one->host->slots;
  return one->size.gpus > 0 ? one->size.gpus : one->size.numa_nodes;
}

static bool check_distinct(const member *members, size_t count) {
  for (const member *one = members; one < members + count; one++)
    for (const member *earlier = members; earlier < one && one->ranks > 0; earlier++)
      if (earlier->ranks > 0 && *one->identity && strcmp(one->identity, earlier->identity) == 0)
        return refuse("%s and %s are the same host; name it once", earlier->host->name,
                      one->host->name);
  return true;
}

int place_ranks(member *members, size_t count, const options *given) {
  int placed = 0;
  for (member *one = members; one < members + count; one++) {
    one->ranks = slots_of(one);
    if (given->ranks && one->ranks > given->ranks - placed) one->ranks = (int)given->ranks - placed;
    placed += one->ranks;
  }
  int64_t needed = given->min_ranks ? given->min_ranks : given->ranks;
  if (placed >= needed && placed > 0) return check_distinct(members, count) ? placed : 0;
  return refuse("%s is %d, but the hosts that answered have %d slot(s)",
                given->min_ranks ? "--min-np" : "-np", (int)needed, placed);
}

/* mpirun knows its own host by this name without asking a name server. */
const char *member_mpi_name(const member *self) {
  static char own[HOST_NAME_BYTES];
  return self->is_here && gethostname(own, sizeof own - 1) == 0 ? own : self->host->name;
}

static void add_to_layout(const member *one, mpi_layout *layout) {
  if (one->ranks == 0) return;
  words_add(&layout->hosts, "%s:%d", member_mpi_name(one), one->ranks);
  layout->ranks += one->ranks;
  layout->is_crowded |= one->ranks > one->size.cpus;
}

/* Open MPI 4 puts its own host first whatever the list says, so that is the order everywhere. */
void describe_layout(const member *members, size_t count, mpi_layout *layout) {
  for (size_t i = 0; i < count; i++)
    if (members[i].is_here) add_to_layout(&members[i], layout);
  for (size_t i = 0; i < count; i++)
    if (!members[i].is_here) add_to_layout(&members[i], layout);
}
