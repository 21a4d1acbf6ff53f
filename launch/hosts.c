#include "launch/hosts.h"

#include "cli/outcome.h"
#include "launch/words.h"

#include <ctype.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Nothing that ssh could take for an option, or a shell for more than a word. */
static bool is_name(const char *text, size_t length) {
  for (size_t i = 0; i < length; i++)
    if (!isalnum((unsigned char)text[i]) && text[i] != '_' && (i == 0 || !strchr("-.", text[i])))
      return false;
  return length > 0 && length < HOST_NAME_BYTES;
}

host *hosts_find(const hosts *self, const char *name) {
  for (size_t i = 0; i < self->count; i++)
    if (strcasecmp(self->items[i].name, name) == 0) return &self->items[i];
  return NULL;
}

static int at_least_stated(int slots) { return slots == SLOTS_UNSTATED ? 1 : slots; }

bool hosts_add(hosts *self, const char *name, int slots) {
  const char *at = strchr(name, '@');
  const char *bare = at ? at + 1 : name;
  if (!is_name(bare, strlen(bare)) || (at && !is_name(name, (size_t)(at - name))))
    return refuse("'%.80s' is not a host name or an IPv4 address", name);
  host *known = hosts_find(self, bare);
  if (known) {
    self->has_repeats |= known->slots == SLOTS_UNSTATED || slots == SLOTS_UNSTATED;
    known->slots = at_least_stated(known->slots) + at_least_stated(slots);
    return known->slots <= MAX_SLOTS || refuse("%s has more than %d slots", bare, MAX_SLOTS);
  }
  if (self->count == MAX_HOSTS) return refuse("there are more than %d hosts", MAX_HOSTS);
  self->items = resize(self->items, (self->count + 1) * sizeof *self->items);
  host *added = &self->items[self->count++];
  *added = (host){.slots = slots};
  snprintf(added->name, sizeof added->name, "%s", bare);
  if (at) snprintf(added->user, sizeof added->user, "%.*s", (int)(at - name), name);
  return true;
}

void hosts_share_out(hosts *self, int ranks) {
  int sharers = 0;
  for (size_t i = 0; i < self->count; i++) {
    if (self->items[i].slots == SLOTS_UNSTATED)
      sharers++;
    else
      ranks -= self->items[i].slots;
  }
  for (host *one = self->items; sharers > 0; one++) {
    if (one->slots != SLOTS_UNSTATED) continue;
    one->slots = ranks > 0 ? (ranks + sharers - 1) / sharers : 0;
    ranks -= one->slots;
    sharers--;
  }
}

static bool is_own_address(const char *text) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0) return false;
  bool is_found = false;
  for (const struct ifaddrs *one = all; one && !is_found; one = one->ifa_next) {
    char address[INET_ADDRSTRLEN];
    is_found = one->ifa_addr && one->ifa_addr->sa_family == AF_INET &&
               getnameinfo(one->ifa_addr, sizeof(struct sockaddr_in), address, sizeof address, NULL,
                           0, NI_NUMERICHOST) == 0 &&
               strcmp(address, text) == 0;
  }
  freeifaddrs(all);
  return is_found;
}

bool host_is_local(const host *one) {
  char own[HOST_NAME_BYTES] = "";
  gethostname(own, sizeof own - 1);
  if (strcasecmp(one->name, "localhost") == 0 || strcasecmp(one->name, own) == 0) return true;
  own[strcspn(own, ".")] = '\0';
  return strcasecmp(one->name, own) == 0 ||
         (isdigit((unsigned char)one->name[0]) && is_own_address(one->name));
}
