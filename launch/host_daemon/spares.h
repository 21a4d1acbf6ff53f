/* A spare is a Python process that has run the script's first imports, and waits to become a rank
 * of the next attempt. python/halay/_spare.py is its other half. Libraries size their thread pools
 * as they are imported, so a spare serves only a rank that has the same CPUs. */
#pragma once

#include "launch/common/local_socket.h"
#include "launch/common/strings.h"
#include "launch/hosts/topology.h"

#include <sys/types.h>

/* The arrays have one entry for each local rank. A pid is 0 once its spare has ended. */
typedef struct spare_list {
  pid_t *pids;
  char (*socket_names)[NAME_BYTES];
  int count;
} spare_list;

/* Does nothing unless the program is `python [-u] SCRIPT ...`. A NULL `topology` binds no spare. */
void spares_start(spare_list *self, const strlist *program, const host_topology *topology,
                  int ranks);
/* Returns whether the process was one of these spares. */
bool spares_note_exit(spare_list *self, pid_t process);
void spares_kill(spare_list *self);
/* Frees the list, and leaves the processes alone. */
void spares_forget(spare_list *self);
