#include "core/json_text.h"

#include "core/utf8.h"

#include <stdio.h>
#include <string.h>

void json_quote(const char *text, char *quoted) {
  *quoted++ = '"';
  while (*text) {
    uint32_t code = 0;
    int length = utf8_read(text, &code);
    if (length == 0 || code < 0x20 || code == '"' || code == '\\') {
      quoted += snprintf(quoted, 7, "\\u%04x", length ? code : 0xfffd);
      text++;
    } else {
      quoted = mempcpy(quoted, text, (size_t)length);
      text += length;
    }
  }
  memcpy(quoted, "\"", 2);
}
