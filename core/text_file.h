/* The one reader of text files. The programs compile it too, so it calls nothing in the library
 * except the public halay_fail. */
#pragma once

#include <halay/status.h>
#include <stddef.h>

/* Reads a whole UTF-8 file or pipe. The text has no byte-order mark, and '\n' ends each line. The
 * caller frees `*text`, which is NULL on failure. */
halay_status text_file_read(const char *path, size_t max_mib, char **text);
