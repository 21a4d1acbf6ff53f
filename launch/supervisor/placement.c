#include "launch/supervisor/placement.h"

#include "cli/errors.h"

#include <string.h>

int usable_slots(const job_host *host) {
  if (host->state != HOST_READY || host->is_leaving) return 0;
  if (host->spec.slots != SLOTS_AUTO) return host->spec.slots;
  return host->resources.gpus > 0 ? host->resources.gpus : host->resources.numa_nodes;
}

static bool check_distinct(const job_host *hosts, size_t count) {
  for (const job_host *host = hosts; host < hosts + count; host++)
    for (const job_host *earlier = hosts; earlier < host && host->ranks > 0; earlier++)
      if (earlier->ranks > 0 && *host->identity && strcmp(host->identity, earlier->identity) == 0)
        return fail("%s and %s are the same host; name it once", earlier->spec.name,
                    host->spec.name);
  return true;
}

int place_ranks(job_host *hosts, size_t count, const options *opts, bool is_first) {
  int placed = 0;
  for (job_host *host = hosts; host < hosts + count; host++) {
    host->ranks = usable_slots(host);
    if (host->ranks > opts->max_ranks - placed) host->ranks = (int)opts->max_ranks - placed;
    placed += host->ranks;
  }
  bool allows_fewer = opts->min_ranks && !(is_first && opts->discovery_script && opts->ranks);
  int64_t needed = allows_fewer ? opts->min_ranks : opts->ranks;
  if (placed >= needed && placed > 0) return check_distinct(hosts, count) ? placed : 0;
  return fail("%s is %d, but the hosts that answered have %d slot(s)",
              allows_fewer ? "--min-np" : "-np", (int)needed, placed);
}

static void add_to_layout(const job_host *host, mpi_layout *layout) {
  if (host->ranks == 0) return;
  strlist_add(&layout->hosts, "%s:%d", job_host_mpi_name(host), host->ranks);
  layout->ranks += host->ranks;
  layout->is_oversubscribed |= host->ranks > host->resources.cpus;
}

/* Open MPI 4 always gives its own host the first ranks, so halayrun does so under every MPI. */
void describe_layout(const job_host *hosts, size_t count, mpi_layout *layout) {
  for (size_t i = 0; i < count; i++)
    if (hosts[i].is_local) add_to_layout(&hosts[i], layout);
  for (size_t i = 0; i < count; i++)
    if (!hosts[i].is_local) add_to_layout(&hosts[i], layout);
}
