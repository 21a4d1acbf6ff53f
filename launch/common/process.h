/* Starts child processes, and makes sure that none outlives the job. */
#pragma once

#include "cli/stopwatch.h"

#include <stdbool.h>
#include <sys/types.h>

/* When a job ends, its program gets SIGTERM, and SIGKILL this much later. */
enum { KILL_DELAY_SECONDS = 2 };

/* Makes this process the parent of its orphaned descendants. Returns a signalfd that delivers
 * SIGCHLD and the signals that would otherwise end the process. */
int process_become_subreaper(void);
/* Returns 0 if no signal is pending. `is_from_parent` may be NULL. */
int process_next_signal(int signal_fd, bool *is_from_parent);

/* A SIGTERM for every process of a job, as from a scheduler, must not end mpirun or ssh while the
 * program saves. So all children but the program start with SIGTERM blocked. */
typedef enum child_kind {
  CHILD_PROGRAM,
  CHILD_HELPER,
  CHILD_DETACHED /* a helper that outlives this process, and must notice its end by itself */
} child_kind;

/* Runs argv in a new session, which Ctrl-C does not reach. The child is killed when this process
 * ends, unless it is detached. An fd of -1 means /dev/null. If exec fails, the child prints why and
 * exits with 126 or 127, as under a shell. */
pid_t process_start(char *const *argv, int input, int output, int errors, child_kind kind);

/* Runs argv, and returns its stdout and stderr as one text, which the caller frees. A program that
 * writes nothing for `timeout_ms` is killed, unless that is -1. */
char *process_capture(char *const *argv, int timeout_ms);

/* Reaps exited children, and returns true with `child`'s status if that is among them. */
bool process_reap(pid_t child, int *status);
void process_kill_descendants(void);
/* Leaves the `count` children in `kept` alone. */
void process_kill_descendants_but(const pid_t *kept, size_t count);
/* As fork, but the child is killed when this process ends. */
pid_t process_fork(void);
/* Each host takes a few file descriptors, and each rank's log files and snapshots take more. */
void process_raise_open_file_limit(void);

/* The parent's end of these pipes is non-blocking. */
void pipe_from_child(int *parent_end, int *child_end);
void pipe_to_child(int *parent_end, int *child_end);
void set_nonblocking(int fd);

/* Both take a status from waitpid. The code is what a shell would put in $?. */
int exit_code_of(int status);
const char *describe_exit(int status);

const char *own_path(void);

/* Returns the seconds since the last call, but at most 1. No event loop waits longer than TICK_MS,
 * so a longer gap means that the job was suspended, and that must not count against a deadline. */
enum { TICK_MS = 250 };
double unsuspended_lap(stopwatch *watch);

/* Prints "cannot ACTION" with errno's text, and ends the program. */
__attribute__((noreturn)) void die_errno(const char *action);
