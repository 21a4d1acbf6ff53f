#include "launch/common/channel.h"

#include "launch/common/strings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A line holds MESSAGE_PREFIX, the kind, the number, a space, and the text with these bytes
 * escaped. */
static const char special[] = {'\n', '\r', '\0', '\\'};
static const char escaped[] = {'n', 'r', '0', '\\'};

void channel_send_bytes(channel *self, message_kind kind, int number, const char *data,
                        size_t bytes) {
  char head[32];
  queue_push(&self->outbox, head,
             (size_t)snprintf(head, sizeof head, MESSAGE_PREFIX "%c%d ", kind, number));
  size_t sent = 0;
  for (size_t i = 0; i < bytes; i++) {
    const char *found = memchr(special, data[i], sizeof special);
    if (!found) continue;
    queue_push(&self->outbox, data + sent, i - sent);
    queue_push(&self->outbox, (char[]){'\\', escaped[found - special]}, 2);
    sent = i + 1;
  }
  queue_push(&self->outbox, data + sent, bytes - sent);
  queue_push(&self->outbox, "\n", 1);
}

void channel_send(channel *self, message_kind kind, int number, const char *text) {
  channel_send_bytes(self, kind, number, text, strlen(text));
}

bool channel_write(channel *self) { return queue_write(&self->outbox, self->write_fd); }
bool channel_read(channel *self) { return queue_read(&self->inbox, self->read_fd); }

static size_t unescape(char *text) {
  char *to = text;
  for (const char *from = text; *from; from++) {
    const char *found = *from == '\\' ? memchr(escaped, from[1], sizeof escaped) : NULL;
    *to++ = *(found ? &special[found - escaped] : from);
    if (found) from++;
  }
  *to = '\0';
  return (size_t)(to - text);
}

bool channel_next_message(channel *self, message *result) {
  if (self->inbox.length == 0) return false;
  char *line = queue_front(&self->inbox);
  char *end = memchr(line, '\n', self->inbox.length);
  if (!end) return false;
  queue_pop(&self->inbox, (size_t)(end + 1 - line));
  *end = '\0';
  line[strcspn(line, "\r")] = '\0';
  *result = (message){MSG_PLAIN_LINE, 0, line, strlen(line)};
  if (!starts_with(line, MESSAGE_PREFIX) || result->bytes <= sizeof MESSAGE_PREFIX) return true;
  result->kind = (message_kind)line[strlen(MESSAGE_PREFIX)];
  result->number = (int)strtol(line + sizeof MESSAGE_PREFIX, &result->text, 10);
  result->text += *result->text == ' ';
  result->bytes = unescape(result->text);
  return true;
}

void channel_close(channel *self) {
  if (self->read_fd >= 0) close(self->read_fd);
  if (self->write_fd >= 0 && self->write_fd != self->read_fd) close(self->write_fd);
  queue_free(&self->inbox);
  queue_free(&self->outbox);
  self->read_fd = self->write_fd = -1;
}
