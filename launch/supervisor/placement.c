#include "launch/supervisor/placement.h"

#include "cli/errors.h"

#include <string.h>

static int slots_of(const job_host *host) {
  if (host->state == HOST_CLOSED) return 0;
  if (host->spec->slots != SLOTS_AUTO) return host->spec->slots;
  return host->resources.gpus > 0 ? host->resources.gpus : host->resources.numa_nodes;
}

static bool check_distinct(const job_host *hosts, size_t count) {
  for (const job_host *host = hosts; host < hosts + count; host++)
    for (const job_host *earlier = hosts; earlier < host && host->ranks > 0; earlier++)
      if (earlier->ranks > 0 && *host->identity && strcmp(host->identity, earlier->identity) == 0)
        return fail("%s and %s are the same host; name it once", earlier->spec->name,
                    host->spec->name);
  return true;
}

int place_ranks(job_host *hosts, size_t count, const options *opts) {
  int placed = 0;
  for (job_host *host = hosts; host < hosts + count; host++) {
    host->ranks = slots_of(host);
    if (opts->ranks && host->ranks > opts->ranks - placed) host->ranks = (int)opts->ranks - placed;
    placed += host->ranks;
  }
  int64_t needed = opts->min_ranks ? opts->min_ranks : opts->ranks;
  if (placed >= needed && placed > 0) return check_distinct(hosts, count) ? placed : 0;
  return fail("%s is %d, but the hosts that answered have %d slot(s)",
              opts->min_ranks ? "--min-np" : "-np", (int)needed, placed);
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
