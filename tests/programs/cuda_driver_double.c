/* The calls with which halayrun finds GPUs. DOUBLE_GPU_BUSES has a hex digit for each one's bus. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_DEVICE = 101 };

int cuInit(unsigned flags);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetPCIBusId(char *address, int bytes, int device);

static const char *buses(void) {
  const char *digits = getenv("DOUBLE_GPU_BUSES");
  return digits ? digits : "";
}

int cuInit(unsigned flags) { return flags == 0 && *buses() ? SUCCESS : NO_DEVICE; }

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return (size_t)ordinal < strlen(buses()) ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetPCIBusId(char *address, int bytes, int device) {
  snprintf(address, (size_t)bytes, "0000:0%c:00.0", buses()[device]);
  return SUCCESS;
}
