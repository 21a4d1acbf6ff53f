/* A double of the driver calls with which halayrun finds GPUs. DOUBLE_GPU_BUSES has one hex digit
 * for each GPU's PCI bus. CUDA_VISIBLE_DEVICES, if set, selects GPUs by one-digit indices. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_DEVICE = 101 };

int cuInit(unsigned flags);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetPCIBusId(char *address, int bytes, int device);

/* Returns 0 if there is no such device. */
static char bus_of(int device) {
  const char *buses = getenv("DOUBLE_GPU_BUSES");
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  size_t index = (size_t)device;
  if (visible && 2 * index >= strlen(visible)) return 0;
  if (visible) index = (size_t)(visible[2 * index] - '0');
  if (!buses || index >= strlen(buses)) return 0;
  return buses[index];
}

int cuInit(unsigned flags) { return flags == 0 && bus_of(0) ? SUCCESS : NO_DEVICE; }

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return bus_of(ordinal) ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetPCIBusId(char *address, int bytes, int device) {
  snprintf(address, (size_t)bytes, "0000:0%c:00.0", bus_of(device));
  return SUCCESS;
}
