#include "launch/hosts/host_list.h"

#include "cli/errors.h"
#include "launch/common/strings.h"

#include <ctype.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

/* A name must hold nothing that ssh could take for an option, or that a shell would interpret. */
static bool is_name(const char *text, size_t length) {
  for (size_t i = 0; i < length; i++)
    if (!isalnum((unsigned char)text[i]) && text[i] != '_' && (i == 0 || !strchr("-.", text[i])))
      return false;
  return length > 0 && length < HOST_NAME_BYTES;
}

host_spec *host_list_find(const host_list *self, const char *name) {
  for (size_t i = 0; i < self->count; i++)
    if (strcasecmp(self->items[i].name, name) == 0) return &self->items[i];
  return NULL;
}

static int slots_or_one(int slots) { return slots == SLOTS_AUTO ? 1 : slots; }

bool host_list_add(host_list *self, const char *name, int slots) {
  const char *at = strchr(name, '@');
  const char *bare = at ? at + 1 : name;
  if (!is_name(bare, strlen(bare)) || (at && !is_name(name, (size_t)(at - name))))
    return fail("'%.80s' is not a host name or an IPv4 address", name);
  host_spec *known = host_list_find(self, bare);
  if (known) {
    self->has_repeats |= known->slots == SLOTS_AUTO || slots == SLOTS_AUTO;
    known->slots = slots_or_one(known->slots) + slots_or_one(slots);
    return known->slots <= MAX_SLOTS || fail("%s has more than %d slots", bare, MAX_SLOTS);
  }
  if (self->count == MAX_HOSTS) return fail("there are more than %d hosts", MAX_HOSTS);
  self->items = reallocate(self->items, (self->count + 1) * sizeof *self->items);
  host_spec *added = &self->items[self->count++];
  *added = (host_spec){.slots = slots};
  snprintf(added->name, sizeof added->name, "%s", bare);
  if (at) snprintf(added->user, sizeof added->user, "%.*s", (int)(at - name), name);
  return true;
}

void host_list_divide_ranks(host_list *self, int ranks) {
  int auto_hosts = 0;
  for (size_t i = 0; i < self->count; i++) {
    if (self->items[i].slots == SLOTS_AUTO)
      auto_hosts++;
    else
      ranks -= self->items[i].slots;
  }
  for (host_spec *spec = self->items; auto_hosts > 0; spec++) {
    if (spec->slots != SLOTS_AUTO) continue;
    spec->slots = ranks > 0 ? (ranks + auto_hosts - 1) / auto_hosts : 0;
    ranks -= spec->slots;
    auto_hosts--;
  }
}

void host_list_set_default_slots(host_list *self, int slots) {
  for (size_t i = 0; i < self->count && slots > 0; i++)
    if (self->items[i].slots == SLOTS_AUTO) self->items[i].slots = slots;
}

static bool is_own_address(const char *text) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0) return false;
  bool is_found = false;
  for (const struct ifaddrs *entry = all; entry && !is_found; entry = entry->ifa_next) {
    char address[INET_ADDRSTRLEN];
    is_found = entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET &&
               getnameinfo(entry->ifa_addr, sizeof(struct sockaddr_in), address, sizeof address,
                           NULL, 0, NI_NUMERICHOST) == 0 &&
               strcmp(address, text) == 0;
  }
  freeifaddrs(all);
  return is_found;
}

bool host_is_local(const host_spec *spec) {
  char own[HOST_NAME_BYTES] = "";
  gethostname(own, sizeof own - 1);
  if (strcasecmp(spec->name, "localhost") == 0 || strcasecmp(spec->name, own) == 0) return true;
  own[strcspn(own, ".")] = '\0';
  return strcasecmp(spec->name, own) == 0 ||
         (isdigit((unsigned char)spec->name[0]) && is_own_address(spec->name));
}
