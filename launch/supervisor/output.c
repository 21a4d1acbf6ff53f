#include "launch/supervisor/output.h"

#include "cli/errors.h"
#include "cli/print.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A header precedes each line in the queue. */
typedef struct line_header {
  int fd;
  size_t bytes;
} line_header;

static void add_line(output *self, int fd, const char *prefix, const char *text, size_t bytes) {
  size_t ending = bytes == 0 || (text[bytes - 1] != '\n' && text[bytes - 1] != '\r');
  line_header header = {fd, strlen(prefix) + bytes + ending};
  queue_push(&self->lines, &header, sizeof header);
  queue_push(&self->lines, prefix, strlen(prefix));
  queue_push(&self->lines, text, bytes);
  queue_push(&self->lines, "\n", ending);
}

void output_message(output *self, const char *format, ...) {
  va_list values;
  va_start(values, format);
  char *line = escaped_vformat(format, values);
  va_end(values);
  add_line(self, STDERR_FILENO, "halayrun: ", line, strlen(line));
  free(line);
}

static void copy_to_file(output *self, const message *line) {
  if (line->number < 0 || line->number >= self->rank_count) return;
  int *fd = &self->rank_fds[2 * line->number + (line->kind == MSG_STDERR)];
  errno = ENOSPC; /* a short write means a full disk, but does not set errno */
  if (*fd < 0 || write(*fd, line->text, line->bytes) == (ssize_t)line->bytes) return;
  output_message(self, "cannot write the output of rank %d in %s: %s", line->number,
                 self->opts->output_folder, strerror(errno));
  close(*fd);
  *fd = -1;
}

void output_rank_line(output *self, const message *line) {
  char tag[16] = "";
  if (!self->opts->is_untagged && strcmp(line->text, "\r") != 0)
    snprintf(tag, sizeof tag, "[%d] ", line->number);
  add_line(self, line->kind == MSG_STDERR ? STDERR_FILENO : STDOUT_FILENO, tag, line->text,
           line->bytes);
  copy_to_file(self, line);
}

static bool open_with_folders(char *path, int *fd) {
  for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    mkdir(path, 0777);
    *slash = '/';
  }
  *fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  return *fd >= 0 || fail("--output-filename: cannot write %s: %s", path, strerror(errno));
}

bool output_open_files(output *self, int ranks) {
  if (!self->opts->output_folder || ranks <= self->rank_count) return true;
  if (self->rank_digits == 0) self->rank_digits = snprintf(NULL, 0, "%d", ranks - 1);
  self->rank_fds = reallocate(self->rank_fds, 2 * (size_t)ranks * sizeof *self->rank_fds);
  for (int i = 2 * self->rank_count; i < 2 * ranks; i++) {
    char *path = format_string("%s/rank.%0*d/%s", self->opts->output_folder, self->rank_digits,
                               i / 2, i % 2 ? "stderr" : "stdout");
    bool is_open = open_with_folders(path, &self->rank_fds[i]);
    free(path);
    if (!is_open) return false;
  }
  self->rank_count = ranks;
  return true;
}

/* stdout and stderr stay blocking, because other processes share their flags. A pipe that polls as
 * writable accepts PIPE_BUF bytes without blocking, so no write is larger. */
int output_flush(output *self) {
  while (self->lines.length > 0) {
    line_header header;
    memcpy(&header, queue_front(&self->lines), sizeof header);
    bool is_ready =
        poll(&(struct pollfd){header.fd, POLLOUT, 0}, 1, self->may_drop_lines ? 50 : 0) > 0;
    if (!is_ready && !self->may_drop_lines) return header.fd;
    if (!is_ready) {
      queue_pop(&self->lines, self->lines.length);
      break;
    }
    ssize_t written = write(header.fd, queue_front(&self->lines) + sizeof header,
                            header.bytes < PIPE_BUF ? header.bytes : PIPE_BUF);
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) return header.fd;
    self->is_pipe_closed |= written < 0 && errno == EPIPE;
    if (written < 0 && errno != EPIPE) self->write_errno = errno;
    size_t done = written < 0 ? header.bytes : (size_t)written;
    header.bytes -= done;
    queue_pop(&self->lines, header.bytes > 0 ? done : done + sizeof header);
    if (header.bytes > 0) memcpy(queue_front(&self->lines), &header, sizeof header);
  }
  return -1;
}

bool output_is_full(const output *self) { return self->lines.length >= QUEUE_FULL_BYTES; }
