#include "core/containers/name_table.h"

#include "core/containers/hash.h"
#include "core/util.h"

#include <stdlib.h>
#include <string.h>

named name_key(const char *name) { return (named){name, hash_bytes(name, strlen(name), 0), NULL}; }

static named **chain_of(const name_table *self, const named *key) {
  return &self->chains[key->hash & (self->chain_count - 1)];
}

named *name_table_find(const name_table *self, const named *key) {
  named *item = self->count > 0 ? *chain_of(self, key) : NULL;
  while (item && (item->hash != key->hash || strcmp(item->name, key->name) != 0)) item = item->next;
  return item;
}

static void link_item(name_table *self, named *item) {
  item->next = *chain_of(self, item);
  *chain_of(self, item) = item;
  self->count++;
}

static halay_status grow(name_table *self) {
  name_table grown = {.chain_count = max_size(64, 2 * self->chain_count)};
  grown.chains = calloc(grown.chain_count, sizeof(named *));
  if (!grown.chains) return OUT_OF_MEMORY("a table of names");
  for (size_t i = 0; i < self->chain_count; i++)
    for (named *item = self->chains[i], *next = NULL; item; item = next) {
      next = item->next;
      link_item(&grown, item);
    }
  free(self->chains);
  *self = grown;
  return HALAY_OK;
}

halay_status name_table_insert(name_table *self, named *item) {
  if (2 * self->count >= self->chain_count) TRY(grow(self));
  link_item(self, item);
  return HALAY_OK;
}

void name_table_remove(name_table *self, const named *item) {
  named **link = chain_of(self, item);
  while (*link != item) link = &(*link)->next;
  *link = item->next;
  self->count--;
}
