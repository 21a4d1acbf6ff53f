/* Large host buffers, on huge pages where the system allows. */
#pragma once

#include "core/util.h"

#include <stdbool.h>

#define HUGE_PAGE_BYTES (2 * MIB)

/* Returns private zeroed pages, or NULL. */
void *pages_map(size_t bytes);
void pages_unmap(void *memory, size_t bytes);

/* Maps a file as shared pages, aligned so that they can become huge pages. Returns NULL on failure.
 * pages_unmap removes the mapping. */
void *pages_map_file(int file, size_t bytes);

/* Zeroes shared pages and backs them with memory now. Returns false if their file system is full,
 * where a plain store would raise SIGBUS. */
bool pages_claim(void *shared, size_t bytes);

size_t page_bytes(void);
