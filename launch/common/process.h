/* Starting processes, and making sure that none is left. */
#ifndef HALAY_LAUNCH_COMMON_PROCESS_H
#define HALAY_LAUNCH_COMMON_PROCESS_H

#include "cli/stopwatch.h"

#include <stdbool.h>
#include <sys/types.h>

/* When a job ends, its program gets SIGTERM, and SIGKILL this much later. */
enum { KILL_DELAY_SECONDS = 2 };

/* Makes this process the parent of its orphaned descendants, and returns a file from which
 * process_take_signal reads SIGCHLD and the signals that would have ended it. */
int process_become_subreaper(void);
/* 0 if there is none. */
int process_next_signal(int signal_fd);

/* Runs argv in a session of its own, out of reach of Ctrl-C, and never longer than this process.
 * A file of -1 means /dev/null. A program that cannot run says why and exits as under a shell. */
pid_t process_start(char *const *argv, int input, int output, int errors);
/* The same, for a child that notices this process's end by itself. */
pid_t process_start_detached(char *const *argv, int input, int output, int errors);

/* Runs argv, and returns its stdout and stderr as one text, which the caller frees. A program that
 * writes nothing for `timeout_ms` is killed, unless that is -1. */
char *process_capture(char *const *argv, int timeout_ms);

/* Reaps exited children, without waiting. Returns true, with its status, if `child` is among them.
 */
bool process_reap(pid_t child, int *status);
/* Kills and reaps every descendant. */
void process_kill_descendants(void);

/* A pipe of which this process keeps one end, which does not block. */
void pipe_from_child(int *parent_end, int *child_end);
void pipe_to_child(int *parent_end, int *child_end);
void set_nonblocking(int fd);

/* Both take a status from waitpid. The code is a shell's $?, and the text lasts until the next
 * call. */
int exit_code_of(int status);
const char *describe_exit(int status);

const char *own_path(void);

/* The seconds since the last call, from a loop that never waits for more than TICK_MS. A longer gap
 * means that the job was suspended, which must not run down its deadlines. */
enum { TICK_MS = 250 };
double unsuspended_lap(stopwatch *watch);

/* Prints the action and errno, and ends the program. */
__attribute__((noreturn)) void die_errno(const char *action);

#endif
