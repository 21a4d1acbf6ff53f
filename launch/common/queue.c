#include "launch/common/queue.h"

#include "launch/common/strings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void queue_push(queue *self, const void *data, size_t bytes) {
  if (bytes == 0) return;
  if (self->start + self->length + bytes > self->capacity) {
    if (self->length > 0) memmove(self->memory, queue_front(self), self->length);
    self->start = 0;
    self->capacity = 2 * (self->length + bytes) + 4096;
    self->memory = reallocate(self->memory, self->capacity);
  }
  memcpy(queue_front(self) + self->length, data, bytes);
  self->length += bytes;
}

void queue_pop(queue *self, size_t bytes) {
  self->start += bytes;
  self->length -= bytes;
}

void queue_free(queue *self) {
  free(self->memory);
  *self = (queue){0};
}

static bool may_try_again(void) { return errno == EAGAIN || errno == EINTR; }

bool queue_read(queue *self, int fd) {
  char piece[1 << 16];
  ssize_t bytes = read(fd, piece, sizeof piece);
  if (bytes > 0) queue_push(self, piece, (size_t)bytes);
  return bytes > 0 || (bytes < 0 && may_try_again());
}

bool queue_write(queue *self, int fd) {
  while (self->length > 0) {
    ssize_t bytes = write(fd, queue_front(self), self->length);
    if (bytes < 0 && may_try_again()) return true;
    queue_pop(self, bytes < 0 ? self->length : (size_t)bytes);
    if (bytes < 0) return false;
  }
  return true;
}
