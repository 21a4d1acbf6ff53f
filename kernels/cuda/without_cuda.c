/* A build without the CUDA toolkit links these stubs in place of the GPU device and back ends. */
#include "kernels/matrix_backend.h"

static halay_status refuse(void) {
  return FAIL(HALAY_ERROR_UNSUPPORTED, "this Halay was built without the CUDA toolkit");
}

halay_status gpu_device_open(int index, int local_rank, gpu_device **result) {
  (void)index;
  (void)local_rank;
  *result = NULL;
  return refuse();
}

halay_status cuda_backend_create(const gpu_device *gpu, backend **result) {
  (void)gpu;
  *result = NULL;
  return refuse();
}

halay_status cuda_matrix_backend_create(const gpu_device *gpu, backend *kernels,
                                        matrix_backend **result) {
  (void)gpu;
  (void)kernels;
  *result = NULL;
  return refuse();
}

const bool gpu_device_is_built = false;
