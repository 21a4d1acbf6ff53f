#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Decodes the first character of `text`. Returns its length, or 0 if the bytes are not UTF-8. */
static inline int utf8_read(const char *text, uint32_t *code) {
  static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
  const unsigned char *at = (const unsigned char *)text;
  *code = at[0];
  if (at[0] < 0x80) return 1;
  int length = 0;
  while (length < 5 && (at[0] << length & 0x80)) length++;
  if (length < 2 || length > 4) return 0;
  *code &= 0x7fU >> length;
  for (int i = 1; i < length; i++) {
    if ((at[i] & 0xc0) != 0x80) return 0;
    *code = *code << 6 | (at[i] & 0x3fU);
  }
  if (*code < least[length] || *code > 0x10ffff) return 0;
  return *code < 0xd800 || *code > 0xdfff ? length : 0;
}

static inline bool is_utf8(const char *text) {
  uint32_t code = 0;
  for (int length = 1; *text && length > 0; text += length) length = utf8_read(text, &code);
  return !*text;
}
