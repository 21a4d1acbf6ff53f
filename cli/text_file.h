/* Text files as people save them. */
#ifndef HALAY_CLI_TEXT_FILE_H
#define HALAY_CLI_TEXT_FILE_H

/* The whole file, of at most 16 MiB, with '\n' ending each line and no byte-order mark; UTF-16
 * becomes UTF-8. The caller frees it. NULL with the reason in halay_last_error(). */
char *text_file_read(const char *path);

#endif
