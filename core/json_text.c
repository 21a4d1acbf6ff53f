#include "core/json_text.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* The length of the character of two bytes or more that starts here, or 0 if there is none. */
static int sequence_length(const unsigned char *at) {
  static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
  int length = 0;
  while (length < 5 && (at[0] << length & 0x80)) length++;
  if (length < 2 || length > 4) return 0;
  uint32_t code = at[0] & (0x7fU >> length);
  for (int i = 1; i < length; i++) {
    if ((at[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (at[i] & 0x3fU);
  }
  return code >= least[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

void json_quote(const char *text, char *quoted) {
  *quoted++ = '"';
  for (const unsigned char *at = (const unsigned char *)text; *at;) {
    int length = *at < 0x80 ? 1 : sequence_length(at);
    if (length == 0 || *at < 0x20 || *at == '"' || *at == '\\') {
      quoted += snprintf(quoted, 7, "\\u%04x", length ? *at : 0xfffd);
      at++;
    } else {
      quoted = mempcpy(quoted, at, (size_t)length);
      at += length;
    }
  }
  memcpy(quoted, "\"", 2);
}
