/* A program that starts its own workers, and needs no mpirun. It gives Halay each worker's rank and
 * an allgather, which here goes through shared memory. Any channel between the workers will do. */
#include <halay/halay.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORKERS = 3, MAX_PART_BYTES = 1 << 16 };

typedef struct board {
  pthread_barrier_t barrier;
  char parts[WORKERS * MAX_PART_BYTES];
} board;

static int rank;

static halay_status allgather(void *user, const void *own, void *all, size_t bytes,
                              int *late_rank) {
  *late_rank = -1; /* only an allgather with a timeout can name one */
  board *shared = user;
  if (bytes > MAX_PART_BYTES)
    return halay_fail(HALAY_ERROR_RESOURCE, "%zu bytes do not fit", bytes);
  memcpy(shared->parts + (size_t)rank * bytes, own, bytes);
  pthread_barrier_wait(&shared->barrier);
  memcpy(all, shared->parts, WORKERS * bytes);
  pthread_barrier_wait(&shared->barrier);
  return HALAY_OK;
}

static void check(halay_status status) {
  if (status == HALAY_OK) return;
  fprintf(stderr, "own_launcher: rank %d: %s\n", rank, halay_last_error());
  exit(EXIT_FAILURE);
}

static void work(board *shared) {
  halay_options options = {HALAY_OPTIONS_DEFAULTS, .rank = rank, .world_size = WORKERS,
                           .allgather = allgather, .allgather_user = shared};
  halay_context *context = NULL;
  check(halay_init(&options, &context));
  float value = (float)(rank + 1);
  check(halay_allreduce(context, "value", &value, 1, HALAY_F32, HALAY_SUM));
  if (rank == 0) printf("sum = %g\n", value);
  check(halay_shutdown(context));
}

int main(void) {
  board *shared =
      mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return EXIT_FAILURE;
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &attributes, WORKERS);
  for (rank = 0; rank < WORKERS; rank++)
    if (fork() == 0) {
      work(shared);
      return EXIT_SUCCESS;
    }
  int failures = 0;
  for (int status = 0; wait(&status) > 0;) failures += status != 0;
  return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
