#include "launch/doctor/check_build.h"

#include "cli/errors.h"
#include "cli/print.h"
#include "launch/common/libraries.h"
#include "launch/hosts/topology.h"

/* Only the library knows whether it was built for GPUs. */
static void print_device_support(void) {
  setenv("OMPI_MCA_btl", "self", 1); /* or a lone Open MPI 5 leaves a file in /dev/shm */
  halay_context *context = NULL;
  halay_options wanted = {HALAY_OPTIONS_DEFAULTS, .device = "cuda"};
  if (halay_init(&wanted, &context) == HALAY_OK)
    printf("GPU: %s\n", halay_device_name(context));
  else
    printf("GPU: %s\n", halay_last_error());
  check(halay_shutdown(context));
  check(halay_init(NULL, &context));
  printf("CPU kernels: %s\n", halay_kernels_name(context));
  check(halay_shutdown(context));
}

bool print_check_build(const mpirun *mpi) {
  host_topology local;
  if (!topology_load(&local)) return false;
  printf("Halay: %s\n", halay_version());
  print_line(stdout, "MPI: %s", mpi->version);
  print_line(stdout, "mpirun: %s", mpi->path);
  printf("CUDA driver: %s\nNCCL: %s\n", cuda_driver_version(), nccl_version());
  print_device_support();
  printf("this host: %d GPU(s), %d NUMA node(s), %d CPU(s)\n", local.resources.gpus,
         local.resources.numa_nodes, local.resources.cpus);
  topology_free(&local);
  return true;
}
