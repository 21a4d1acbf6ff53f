/* A hash table of items that carry their own name and link. All zeros is an empty one. */
#ifndef HALAY_CORE_CONTAINERS_NAME_TABLE_H
#define HALAY_CORE_CONTAINERS_NAME_TABLE_H

#include "core/status.h"

typedef struct named {
  const char *name;
  uint64_t hash;
  struct named *next;
} named;

typedef struct name_table {
  named **chains; /* the owner frees it */
  size_t count, chain_count;
} name_table;

named name_key(const char *name);

/* NULL if there is none of that name. */
named *name_table_find(const name_table *self, const named *key);
halay_status name_table_insert(name_table *self, named *item);
void name_table_remove(name_table *self, const named *item);

#endif
