#pragma once

#include <halay/halay.h>
#include <stdio.h>

/* Prints one line with the job's ranks, hosts, transport and device. */
static inline void print_topology(const halay_context *context) {
  printf("%d rank(s) on %d host(s); transport %s, kernels %s, ", halay_size(context),
         halay_host_count(context), halay_transport_name(context), halay_kernels_name(context));
  if (halay_gpu_index(context) >= 0)
    printf("rank 0 on GPU %d (%s)\n", halay_gpu_index(context), halay_device_name(context));
  else
    printf("%d thread(s) a rank\n", halay_thread_count(context));
}
