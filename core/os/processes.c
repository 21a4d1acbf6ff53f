#include "core/os/processes.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STAT_BYTES = 512 };

/* The file begins "PID (NAME) STATE PARENT". Returns the text from STATE on, or "". */
static const char *read_stat(pid_t process, char text[STAT_BYTES]) {
  snprintf(text, STAT_BYTES, "/proc/%d/stat", process);
  int file = open(text, O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  ssize_t bytes = read(file, text, STAT_BYTES - 1);
  close(file);
  text[bytes > 0 ? bytes : 0] = '\0';
  const char *end_of_name = strrchr(text, ')');
  return end_of_name ? end_of_name + strlen(") ") : "";
}

pid_t process_parent(pid_t process) {
  char text[STAT_BYTES];
  const char *state = read_stat(process, text);
  return *state ? (pid_t)strtol(state + 1, NULL, 10) : 0;
}

bool process_is_alive(pid_t process) {
  char text[STAT_BYTES];
  return (kill(process, 0) == 0 || errno != ESRCH) && *read_stat(process, text) != 'Z';
}

uint64_t process_pid_namespace(void) {
  struct stat info;
  return stat("/proc/self/ns/pid", &info) == 0 ? info.st_ino : 0;
}

bool process_is_stopped(pid_t process) {
  char text[STAT_BYTES];
  return *read_stat(process, text) == 'T';
}
