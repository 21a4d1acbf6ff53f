#ifndef HALAY_CORE_JSON_TEXT_H
#define HALAY_CORE_JSON_TEXT_H

/* Any bytes as a JSON string; those that are not UTF-8 become U+FFFD. `quoted` has room for six
 * bytes for each of the text's, and three more. */
void json_quote(const char *text, char *quoted);

#endif
