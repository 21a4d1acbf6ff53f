/* A FIFO of bytes that are read from, or wait to be written to, a file descriptor. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A zeroed struct is an empty queue. */
typedef struct queue {
  char *memory;
  size_t start, length, capacity;
} queue;

/* A process stops reading while this much output is queued, so a slow reader slows the ranks. */
enum { QUEUE_FULL_BYTES = 1 << 20 };

static inline char *queue_front(const queue *self) { return self->memory + self->start; }

void queue_push(queue *self, const void *data, size_t bytes);
/* The popped bytes stay readable until the next push or read. */
void queue_pop(queue *self, size_t bytes);
void queue_free(queue *self);

/* Calls read once. Returns false at the end of the file. */
bool queue_read(queue *self, int fd);
/* Writes all that the fd accepts. If the reader is gone, empties the queue and returns false. */
bool queue_write(queue *self, int fd);
