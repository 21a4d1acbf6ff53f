/* The choice between NCCL and MPI messages. */
#include "collectives/transport/gpu/transport.h"

#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/nccl_library.h"

#include <stdlib.h>
#include <string.h>

typedef struct rank_facts {
  char uuid[GPU_UUID_BYTES];
  int nccl_version;
  int rank;
} rank_facts;

static int compare_gpus(const void *a, const void *b) {
  int order = memcmp(((const rank_facts *)a)->uuid, ((const rank_facts *)b)->uuid, GPU_UUID_BYTES);
  return order ? order : ((const rank_facts *)a)->rank - ((const rank_facts *)b)->rank;
}

static halay_status compare_ranks(rank_facts *all, int ranks) {
  for (int rank = 1; rank < ranks; rank++)
    if (all[rank].nccl_version != all[0].nccl_version)
      return FAIL(HALAY_ERROR_UNSUPPORTED, "rank %d has NCCL version %d, but rank %d has %d",
                  all[0].rank, all[0].nccl_version, all[rank].rank, all[rank].nccl_version);
  qsort(all, (size_t)ranks, sizeof *all, compare_gpus);
  for (int i = 1; i < ranks; i++)
    if (memcmp(all[i - 1].uuid, all[i].uuid, GPU_UUID_BYTES) == 0)
      return FAIL(HALAY_ERROR_UNSUPPORTED, "ranks %d and %d share a GPU, which NCCL does not allow",
                  all[i - 1].rank, all[i].rank);
  return HALAY_OK;
}

/* Collective, with the same answer on all ranks. */
static halay_status check_nccl_is_usable(const gpu *owner, process_set *set) {
  const set_layout *layout = set_layout_of(set);
  nccl_library nccl = {0};
  rank_facts *all = calloc((size_t)layout->size, sizeof *all);
  halay_status status =
      agree_on_outcome(set, all ? nccl_library_load(&nccl) : OUT_OF_MEMORY("the list of GPUs"));
  if (status == HALAY_OK) {
    all[layout->rank] =
        (rank_facts){.nccl_version = nccl.version, .rank = set_whole_rank(set, layout->rank)};
    memcpy(all[layout->rank].uuid, owner->device->uuid, GPU_UUID_BYTES);
    status = set_allgather(set, all, sizeof *all);
  }
  if (status == HALAY_OK) status = compare_ranks(all, layout->size);
  set_free(set, all);
  return status;
}

halay_status gpu_link_choose(gpu *owner, process_set *set, gpu_link **link) {
  const settings *chosen = owner->settings;
  const set_layout *layout = set_layout_of(set);
  if (chosen->transport == TRANSPORT_MESSAGES ||
      (layout->size == 1 && chosen->transport == TRANSPORT_AUTO))
    return pinned_link_create(owner, set, link);
  halay_status status = check_nccl_is_usable(owner, set);
  if (status == HALAY_OK) return nccl_link_create(owner, set, link);
  if (status != HALAY_ERROR_UNSUPPORTED || chosen->transport == TRANSPORT_NCCL) return status;
  /* If the link over all ranks exists, it has already given this warning. */
  if (layout->rank == 0 && !owner->link)
    log_write(&chosen->log, HALAY_LOG_WARNING,
              "%s; GPU memory goes over MPI through pinned memory, which is slower",
              halay_last_error());
  return pinned_link_create(owner, set, link);
}
