#include "collectives/mpi/start.h"

#include "collectives/mpi/pmi_server.h"
#include "collectives/mpi/search.h"
#include "core/os/threads.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void signal_handlers_save(signal_handlers *self) {
  for (int number = 1; number <= SIGSYS; number++) sigaction(number, NULL, &self->actions[number]);
}

/* Setting even the same action again can discard a pending signal, so only changes are undone. */
void signal_handlers_restore(const signal_handlers *self) {
  signal_handlers now;
  signal_handlers_save(&now);
  for (int number = 1; number <= SIGSYS; number++)
    if (now.actions[number].sa_handler != self->actions[number].sa_handler)
      sigaction(number, &self->actions[number], NULL);
}

/* ---- Variables that are set only while MPI starts, so that NCCL and children do not see them. */

typedef struct temporary_variables {
  const char *names[16];
  char *old_values[16];
  size_t count;
} temporary_variables;

static void set_variable(temporary_variables *self, const char *name, const char *value) {
  const char *old_value = getenv(name);
  self->names[self->count] = name;
  self->old_values[self->count++] = old_value ? strdup(old_value) : NULL;
  setenv(name, value, 1);
}

static void set_default(temporary_variables *self, const char *name, const char *value) {
  if (!getenv(name)) set_variable(self, name, value);
}

static void set_number(temporary_variables *self, const char *name, uint64_t value) {
  char text[24];
  snprintf(text, sizeof text, "%" PRIu64, value);
  set_variable(self, name, text);
}

static void restore_variables(temporary_variables *self) {
  for (size_t i = 0; i < self->count; i++) {
    if (self->old_values[i])
      setenv(self->names[i], self->old_values[i], 1);
    else
      unsetenv(self->names[i]);
    free(self->old_values[i]);
  }
}

/* MPI's network transports would listen on every address, although one host needs none of them. A
 * site's UCX is left alone, because the site's Open MPI may refuse to start on a restricted one. */
static void keep_off_the_network(temporary_variables *variables, bool has_own_mpich) {
  set_default(variables, "OMPI_MCA_btl", "self,vader");
  if (!has_own_mpich) return;
  set_default(variables, "UCX_TLS", "self,sm");
  set_default(variables, "FI_TCP_IFACE", "lo");
  set_default(variables, "FI_SOCKETS_IFACE", "lo");
}

/* ---- Starting. */

void unlink_mpich_shared_memory(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps) return;
  for (char line[PATH_MAX]; fgets(line, sizeof line, maps);) {
    line[strcspn(line, "\n")] = '\0';
    const char *path = strstr(line, " /dev/shm/mpich_shm_");
    if (path) unlink(path + 1);
  }
  fclose(maps);
}

enum { STILL_STARTING = -1 };
static atomic_int init_code = STILL_STARTING;

static void *call_init(void *unused) {
  init_code = mpi.Init_thread(NULL, NULL, THREAD_MULTIPLE, &(int){0});
  return unused;
}

/* MPI_Init_thread waits for the other ranks with no deadline, so it gets a thread that can be left
 * behind. Meanwhile the caller's thread answers MPICH, if there is a `server`. */
static halay_status run_init(pmi_server *server, start_waiter waiter) {
  if (!server) TRY(waiter.idle(waiter.argument, -1));
  pthread_t thread;
  if (start_thread_without_signals(&thread, call_init, NULL) != 0)
    return FAIL(HALAY_ERROR_RESOURCE, "halay_init: cannot start a thread");
  pthread_detach(thread);
  while (init_code == STILL_STARTING)
    TRY(server ? pmi_server_answer(server) : waiter.idle(waiter.argument, -1));
  if (init_code == 0) return HALAY_OK;
  return FAIL(HALAY_ERROR_TRANSPORT, "halay_init: MPI_Init_thread failed with code %d", init_code);
}

static halay_status start(temporary_variables *variables, pmi_server *server, start_waiter waiter) {
  halay_status status = run_init(server, waiter);
  restore_variables(variables);
  return status;
}

halay_status mpi_start_under_launcher(const mpi_launcher *launcher, start_waiter waiter) {
  temporary_variables variables = {0};
  /* With no launcher, Open MPI 4 would otherwise fork a daemon, which in turn insists on ssh. */
  set_default(&variables, "OMPI_MCA_ess_singleton_isolated", "1");
  if (!launcher || launcher_has_one_host(launcher))
    keep_off_the_network(&variables, mpi_is_bundled());
  return start(&variables, NULL, waiter);
}

halay_status mpi_start_with_allgather(const halay_options *options, start_waiter waiter) {
  pmi_server server;
  halay_status status = pmi_server_open(&server, options, waiter);
  if (status == HALAY_OK) {
    temporary_variables variables = {0};
    set_variable(&variables, "MPIR_CVAR_PMI_VERSION", "1");
    set_number(&variables, "PMI_FD", (uint64_t)server.client_fd);
    set_number(&variables, "PMI_RANK", (uint64_t)options->rank);
    set_number(&variables, "PMI_SIZE", (uint64_t)options->world_size);
    /* MPICH takes the ranks that have the same name here for one host. */
    set_number(&variables, "PMI_HOSTNAME", server.host_id);
    if (server.has_one_host) keep_off_the_network(&variables, true);
    status = start(&variables, &server, waiter);
  }
  pmi_server_free(&server);
  return status;
}
