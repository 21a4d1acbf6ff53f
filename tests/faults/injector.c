#include "tests/faults/injector.h"

#include "tests/support/wrap.h"

#include <errno.h>
#include <execinfo.h>
#include <jansson.h>
#include <mpi.h>
#include <pthread.h>
#include <regex.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MAX_SITES = 4096, MAX_BLOCKS = 1 << 14 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *armed_family = "";
static const char *_Atomic failed_function;
static int armed_site, site_count;
static uintptr_t sites[MAX_SITES];
static void *blocks[MAX_BLOCKS];
static size_t block_count;

/* Allocations and MPI calls go through helpers, so more of their callers count. */
static __attribute__((noinline)) bool should_fail(const char *family, const char *function) {
  if (failed_function || armed_site == 0 || strcmp(family, armed_family) != 0) return false;
  void *frames[8];
  int depth =
      backtrace(frames, strcmp(family, "memory") == 0 ? 7 : 4 + (strcmp(family, "MPI") == 0));
  uintptr_t site = 0;
  for (int i = 0; i < depth; i++) site = 31 * site + (uintptr_t)frames[i];
  pthread_mutex_lock(&lock);
  int index = 0;
  while (index < site_count && sites[index] != site) index++;
  if (index == site_count && site_count < MAX_SITES) sites[site_count++] = site;
  bool is_hit = !failed_function && index + 1 == armed_site;
  if (is_hit) failed_function = function;
  pthread_mutex_unlock(&lock);
  if (is_hit) errno = ENOMEM;
  return is_hit;
}

void injector_arm(const char *family, int site) {
  json_set_alloc_funcs(malloc, free);
  armed_family = family;
  armed_site = site;
  site_count = 0;
  failed_function = NULL;
}

const char *injector_failed_function(void) { return failed_function; }
size_t injector_live_blocks(void) { return block_count; }

static void *track_block(void *block) {
  pthread_mutex_lock(&lock);
  if (block_count == MAX_BLOCKS) abort();
  if (block) blocks[block_count++] = block;
  pthread_mutex_unlock(&lock);
  return block;
}

static void untrack_block(const void *block) {
  pthread_mutex_lock(&lock);
  for (size_t i = block_count; i-- > 0;)
    if (blocks[i] == block) {
      blocks[i] = blocks[--block_count];
      break;
    }
  pthread_mutex_unlock(&lock);
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */

WRAP(void *, malloc, (size_t bytes)) {
  return should_fail("memory", "malloc") ? NULL : track_block(__real_malloc(bytes));
}
WRAP(void *, calloc, (size_t count, size_t bytes)) {
  return should_fail("memory", "calloc") ? NULL : track_block(__real_calloc(count, bytes));
}
WRAP(char *, strdup, (const char *text)) {
  return should_fail("memory", "strdup") ? NULL : track_block(__real_strdup(text));
}
WRAP(void *, realloc, (void *block, size_t bytes)) {
  if (should_fail("memory", "realloc")) return NULL;
  untrack_block(block);
  return track_block(__real_realloc(block, bytes));
}
WRAP(int, posix_memalign, (void **block, size_t alignment, size_t bytes)) {
  if (should_fail("memory", "posix_memalign")) return ENOMEM;
  int code = __real_posix_memalign(block, alignment, bytes);
  track_block(*block);
  return code;
}
WRAP(void, free, (void *block)) {
  untrack_block(block);
  __real_free(block);
}

/* The remaining functions take only integers, pointers and NCCL's id. One wrapper with 24 integer
 * parameters therefore passes the arguments of any of them on unchanged. */
#define EIGHT(f, n) f(n##0), f(n##1), f(n##2), f(n##3), f(n##4), f(n##5), f(n##6), f(n##7)
#define WORDS(f) EIGHT(f, a), EIGHT(f, b), EIGHT(f, c)
#define DECLARE(name) long name
#define PASS(name) name
#define FAILS_WITH(code, family, name)                                                             \
  WRAP(long, name, (WORDS(DECLARE))) {                                                             \
    return should_fail(family, #name) ? (code) : __real_##name(WORDS(PASS));                       \
  }

enum {
  asprintf_failure = -1,
  mmap_failure = -1,
  pthread_create_failure = EAGAIN,
  regcomp_failure = REG_ESPACE
};

#define memory_CALL(name) FAILS_WITH(name##_failure, "memory", name)
#define MPI_CALL(name) FAILS_WITH(MPI_ERR_OTHER, "MPI", name)
#define cuda_CALL(name) FAILS_WITH(999, "cuda", name)
#define nccl_CALL(name) FAILS_WITH(2, "nccl", name)
#include "calls.h"

WRAP(void *, dlsym, (void *library, const char *name)) {
  static const struct {
    const char *name;
    long (*function)(WORDS(DECLARE));
  } wrappers[] = {DLSYM_WRAPPERS};
  for (size_t i = 0; i < sizeof wrappers / sizeof wrappers[0]; i++)
    if (strcmp(name, wrappers[i].name) == 0) return *(void *const *)&wrappers[i].function;
  return __real_dlsym(library, name);
}

/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */
