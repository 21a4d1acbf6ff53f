#pragma once

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

enum { IDENTITY_BYTES = 128 };

/* Two processes get the same identity only if they are on one host. An identity has no spaces.
 * Neither part is unique alone: cloned machines share a host name, and containers a boot id. */
static inline void host_identity(char identity[IDENTITY_BYTES]) {
  char name[HOST_NAME_MAX + 1] = "";
  char boot[40] = "";
  gethostname(name, sizeof name - 1);
  FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
  if (file && fscanf(file, "%39s", boot) != 1) boot[0] = '\0';
  if (file) fclose(file);
  snprintf(identity, IDENTITY_BYTES, "%s/%s", boot, name);
}
