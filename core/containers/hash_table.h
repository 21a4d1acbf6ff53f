/* Includes uthash with the settings that Halay needs. Do not include uthash.h directly. */
#pragma once

/* uthash must not exit when memory is short. An item that it fails to add has a NULL `hh.tbl`. */
#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* A table grows when a chain reaches this length. The default of 10 slows small operations. */
#undef HASH_BKT_CAPACITY_THRESH
#define HASH_BKT_CAPACITY_THRESH 5U
