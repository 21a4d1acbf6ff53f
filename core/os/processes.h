/* Other processes of this host, as /proc shows them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Returns 0 if there is no such process. */
pid_t process_parent(pid_t process);
/* Returns false for a process that has ended, even if its parent has not yet reaped it. */
bool process_is_alive(pid_t process);
/* Whether a signal such as SIGSTOP holds the process. A debugger does not count. */
bool process_is_stopped(pid_t process);
/* A pid means the same in two processes only if this number is the same in both, and is not 0. */
uint64_t process_pid_namespace(void);
