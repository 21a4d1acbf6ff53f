/* Reads hosts and their slots in these formats: "a slots=4" (Open MPI, Horovod), "a:4" (MPICH,
 * Horovod), "a 4", and a line for each slot (PBS). If one of these functions fails,
 * halay_last_error() has the reason.
 */
#pragma once

#include "launch/hosts/host_list.h"

/* Parses the value of -H, such as "a:4,b:4". */
bool hostfile_parse_list(host_list *self, const char *list);
bool hostfile_read(host_list *self, const char *path);
/* As hostfile_read, but the file may name no host. Errors name `origin` in place of the path. */
bool hostfile_read_any(host_list *self, const char *path, const char *origin);
