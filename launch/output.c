#include "launch/output.h"

#include "cli/outcome.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Comes before each line in the queue. */
typedef struct label {
  int file;
  size_t bytes;
} label;

static void add_line(output *self, int file, const char *prefix, const char *text, size_t bytes) {
  size_t ending = bytes == 0 || (text[bytes - 1] != '\n' && text[bytes - 1] != '\r');
  label head = {file, strlen(prefix) + bytes + ending};
  queue_push(&self->lines, &head, sizeof head);
  queue_push(&self->lines, prefix, strlen(prefix));
  queue_push(&self->lines, text, bytes);
  queue_push(&self->lines, "\n", ending);
}

void output_say(output *self, const char *format, ...) {
  char *text = NULL;
  va_list values;
  va_start(values, format);
  int bytes = vasprintf(&text, format, values);
  va_end(values);
  if (bytes < 0) return;
  char *escaped = escaped_copy(text);
  add_line(self, STDERR_FILENO, "halayrun: ", escaped, strlen(escaped));
  free(escaped);
  free(text);
}

static void copy_to_file(output *self, const message *line) {
  if (line->number < 0 || line->number >= self->rank_count) return;
  int *file = &self->rank_files[2 * line->number + (line->kind == ERRORS)];
  errno = ENOSPC; /* which a short write means but does not set */
  if (*file < 0 || write(*file, line->text, line->bytes) == (ssize_t)line->bytes) return;
  output_say(self, "cannot write the output of rank %d in %s: %s", line->number,
             self->given->output_folder, strerror(errno));
  close(*file);
  *file = -1;
}

void output_rank_line(output *self, const message *line) {
  char tag[16] = "";
  if (!self->given->is_untagged && strcmp(line->text, "\r") != 0)
    snprintf(tag, sizeof tag, "[%d] ", line->number);
  add_line(self, line->kind == ERRORS ? STDERR_FILENO : STDOUT_FILENO, tag, line->text,
           line->bytes);
  copy_to_file(self, line);
}

static bool open_with_folders(char *path, int *file) {
  for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    mkdir(path, 0777);
    *slash = '/';
  }
  *file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  return *file >= 0 || refuse("--output-filename: cannot write %s: %s", path, strerror(errno));
}

bool output_open_files(output *self, int ranks) {
  if (!self->given->output_folder || ranks <= self->rank_count) return true;
  if (self->rank_digits == 0) self->rank_digits = snprintf(NULL, 0, "%d", ranks - 1);
  self->rank_files = resize(self->rank_files, 2 * (size_t)ranks * sizeof *self->rank_files);
  for (int i = 2 * self->rank_count; i < 2 * ranks; i++) {
    char *path = text_of("%s/rank.%0*d/%s", self->given->output_folder, self->rank_digits, i / 2,
                         i % 2 ? "stderr" : "stdout");
    bool is_open = open_with_folders(path, &self->rank_files[i]);
    free(path);
    if (!is_open) return false;
  }
  self->rank_count = ranks;
  return true;
}

/* The files are shared with the caller, so they stay blocking. A pipe that polls as writable takes
 * PIPE_BUF bytes. */
int output_flush(output *self) {
  while (self->lines.length > 0) {
    label head;
    memcpy(&head, queue_front(&self->lines), sizeof head);
    bool is_ready = poll(&(struct pollfd){head.file, POLLOUT, 0}, 1, self->is_hurried ? 50 : 0) > 0;
    if (!is_ready && !self->is_hurried) return head.file;
    if (!is_ready) {
      queue_pop(&self->lines, self->lines.length);
      break;
    }
    ssize_t written = write(head.file, queue_front(&self->lines) + sizeof head,
                            head.bytes < PIPE_BUF ? head.bytes : PIPE_BUF);
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) return head.file;
    self->is_broken |= written < 0 && errno == EPIPE;
    if (written < 0 && errno != EPIPE) self->lost_to = errno;
    size_t done = written < 0 ? head.bytes : (size_t)written;
    head.bytes -= done;
    queue_pop(&self->lines, head.bytes > 0 ? done : done + sizeof head);
    if (head.bytes > 0) memcpy(queue_front(&self->lines), &head, sizeof head);
  }
  return -1;
}

bool output_is_full(const output *self) { return self->lines.length >= QUEUE_FULL_BYTES; }
