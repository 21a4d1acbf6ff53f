/* Public structs start with their size, so a program built against one release can run with
 * another. */
#pragma once

#include "core/status.h"

/* Fills `ours` from the caller's struct, which may be NULL. Fields that the caller's lacks become
 * zero. */
halay_status sized_struct_read(const char *type, const void *theirs, void *ours, size_t our_size);

/* Checks the size of a struct that sized_struct_write will be given. */
halay_status sized_struct_check(const char *type, const void *theirs);

/* Copies the fields that the caller's struct, which may be NULL, has room for. */
void sized_struct_write(void *theirs, const void *ours, size_t our_size);
