/* Libraries that need not be installed, and so are loaded at run time. */
#pragma once

/* Returns NULL if the library or the function is missing. */
typedef void (*any_function)(void);
any_function find_function(const char *library, const char *name);

/* Both return "none" if the library is missing. */
const char *cuda_driver_version(void);
const char *nccl_version(void);
