/* Bytes on their way from or to a file descriptor. */
#ifndef HALAY_LAUNCH_COMMON_QUEUE_H
#define HALAY_LAUNCH_COMMON_QUEUE_H

#include <stdbool.h>
#include <stddef.h>

/* Zero is the empty queue. */
typedef struct queue {
  char *memory;
  size_t start, length, capacity;
} queue;

/* A relay whose queue holds this much stops reading, so a slow reader slows the ranks down. */
enum { QUEUE_FULL_BYTES = 1 << 20 };

static inline char *queue_front(const queue *self) { return self->memory + self->start; }

void queue_push(queue *self, const void *data, size_t bytes);
/* The bytes stay where they are until the next push or read. */
void queue_pop(queue *self, size_t bytes);
void queue_free(queue *self);

/* Reads once. False at the end of the file. */
bool queue_read(queue *self, int fd);
/* Writes all that the file takes. False, with the queue emptied, if its reader is gone. */
bool queue_write(queue *self, int fd);

#endif
