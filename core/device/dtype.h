#pragma once

#include <halay/dtype.h>
#include <stdbool.h>
#include <stddef.h>

bool dtype_is_valid(halay_dtype dtype);
size_t dtype_bytes(halay_dtype dtype);
const char *dtype_name(halay_dtype dtype);
