/* Two jobs take random actions on two checkpoint folders. A small model predicts which checkpoints
 * must exist and which one must load. The argument is the number of sequences. */
#include "core/os/files.h"
#include "tests/support/job.h"
#include "tests/support/noise.h"
#include "tests/support/wrap.h"

#include <glob.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { JOBS = 2, FOLDERS = 2, MAX_RANKS = 4, ACTIONS = 60, KEEP = 2, LENGTH = 5000 };

/* ---- A simulated kill: once changes_left reaches 0, none of the rank's writes reach the disk. */

static atomic_int changes_left = -1;

static bool is_killed_now(void) {
  if (changes_left > 0) changes_left--;
  if (changes_left == 0) errno = EIO;
  return changes_left == 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
WRAP(halay_status, file_write, (const char *path, const void *data, size_t bytes)) {
  if (is_killed_now()) return CANNOT("create", path);
  bool is_torn = is_killed_now();
  TRY(__real_file_write(path, data, is_torn ? bytes / 2 : bytes));
  return is_torn ? CANNOT("write", path) : HALAY_OK;
}
WRAP(int, rename, (const char *from, const char *to)) {
  return is_killed_now() ? -1 : __real_rename(from, to);
}
WRAP(int, unlinkat, (int folder, const char *name, int flags)) {
  return is_killed_now() ? -1 : __real_unlinkat(folder, name, flags);
}
/* This skips the long sleeps of a job that waits for a lock. */
WRAP(int, nanosleep, (const struct timespec *length, struct timespec *left)) {
  return length->tv_nsec >= 100000000 ? 0 : __real_nanosleep(length, left);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- The model, of which every rank keeps a full copy. */

typedef struct progress {
  int steps;
  float weight, momentum;
} progress;

typedef struct saved {
  progress at;
  int run;
  bool exists, is_damaged, has_manifest, is_set_aside;
} saved;

typedef struct folder {
  char path[64];
  saved all[ACTIONS + 1]; /* by number, from 1 */
  int count;
} folder;

typedef struct job {
  folder *own_folder; /* NULL while the job is not running */
  progress at;
  int run;
  int newest_seen; /* the newest checkpoint in own_folder when the job loaded from it, or 0 */
  bool has_trained;
  halay_optimizer *optimizer; /* NULL on the ranks that are not in the job */
  halay_checkpoints *checkpoints;
} job;

static halay_context *contexts[JOBS][MAX_RANKS];
static folder folders[FOLDERS];
static job jobs[JOBS];
static uint64_t random_state;
static int runs, sequences;
static struct { int fallbacks, locked_out, foreign, pruned, killed_before, killed_after; } seen;

static int pick(int count) { return (int)noise_below(&random_state, (size_t)count); }

static int newest(const folder *in, bool wants_whole) {
  int number = in->count;
  while (number > 0 && (!in->all[number].exists || (wants_whole && in->all[number].is_damaged)))
    number--;
  return number;
}

static const char *path_of(const folder *in, int number, const char *file) {
  static char path[256];
  snprintf(path, sizeof path, "%.63s/%scheckpoint-%06d-step-%d%s", in->path,
           in->all[number].is_set_aside ? "damaged-" : "", number, in->all[number].at.steps, file);
  return path;
}

static bool is_on_disk(const folder *in, int number) {
  int is_there = rank == 0 && path_exists(path_of(in, number, ""));
  MPI_Bcast(&is_there, 1, MPI_INT, 0, MPI_COMM_WORLD);
  return is_there;
}

static void check_folder(const folder *in) {
  size_t expected = 0;
  for (int number = 1; number <= in->count; number++) {
    bool is_expected = in->all[number].exists || in->all[number].is_set_aside;
    assert_int_equal(path_exists(path_of(in, number, "")), is_expected);
    expected += is_expected;
  }
  char pattern[128];
  glob_t found = {0};
  snprintf(pattern, sizeof pattern, "%.63s/*checkpoint-*", in->path);
  glob(pattern, 0, NULL, &found);
  assert_int_equal(found.gl_pathc, expected);
  globfree(&found);
}

static void check_job(const job *self) {
  static float momenta[LENGTH];
  if (!self->optimizer) return;
  assert_int_equal(halay_optimizer_steps_taken(self->optimizer), self->at.steps);
  OK(halay_param_read_state(halay_optimizer_find(self->optimizer, "w"), "m", momenta, LENGTH));
  for (int i = 0; i < LENGTH; i += 999) {
    NEAR(weights_of(self->optimizer, "w")[i], self->at.weight, 1e-3);
    NEAR(momenta[i], self->at.momentum, 1e-3);
  }
}

/* ---- The actions. */

static void expect(halay_status status, const char *error) {
  if (error)
    FAILS(status, HALAY_ERROR_FILE, error);
  else
    OK(status);
}

static void start(job *self) {
  halay_context *ctx = contexts[self - jobs][pick(ranks)];
  *self = (job){.own_folder = &folders[pick(FOLDERS)], .run = ++runs};
  if (!ctx) return;
  OK(halay_optimizer_create(ctx, "sgd", NULL, &self->optimizer));
  OK(halay_optimizer_set(self->optimizer, "lr", 1));
  OK(halay_optimizer_set(self->optimizer, "momentum", 0.5));
  OK(halay_optimizer_add(self->optimizer, "w", HALAY_F32, (int64_t[]){LENGTH}, 1, NULL));
  OK(halay_optimizer_commit(self->optimizer));
  OK(halay_checkpoints_open(self->optimizer, self->own_folder->path,
                            &(halay_checkpoints_options){HALAY_CHECKPOINTS_DEFAULTS, .keep = KEEP},
                            &self->checkpoints));
}

static void end(job *self) {
  OK(halay_optimizer_destroy(self->optimizer));
  *self = (job){0};
}

static void model_load(job *self, const folder *from, int number, bool is_resume) {
  bool is_own_folder = from == self->own_folder;
  self->at = from->all[number].at;
  self->run = is_resume ? from->all[number].run : ++runs;
  self->newest_seen = is_own_folder ? newest(from, false) : 0;
}

static void load_newest(job *self) {
  folder *from = self->own_folder;
  int whole = newest(from, true);
  bool was_found = false;
  if (self->optimizer)
    expect(halay_checkpoints_load(self->checkpoints, NULL, &was_found),
           whole || !newest(from, false) ? NULL : "no whole checkpoint");
  assert_int_equal(was_found, self->optimizer && whole);
  if (!whole) return;
  model_load(self, from, whole, true);
  const job *other = &jobs[self == jobs];
  if (other->own_folder == from && other->has_trained) return;
  for (saved *one = &from->all[whole + 1]; one <= &from->all[from->count]; one++) {
    seen.fallbacks += one->exists;
    one->is_set_aside |= one->exists;
    one->exists = false;
  }
}

static void load_by_path(job *self) {
  const folder *from = &folders[pick(FOLDERS)];
  int number = from->count - pick(KEEP + 1);
  if (number < 1 || !from->all[number].exists) return;
  bool is_damaged = from->all[number].is_damaged;
  if (self->optimizer)
    expect(halay_checkpoints_load(self->checkpoints, path_of(from, number, ""), NULL),
           is_damaged ? "checkpoint-" : NULL);
  if (!is_damaged)
    model_load(self, from, number, from == self->own_folder && number == newest(from, false));
}

/* Returns the error that the job must get if it trains or saves, or NULL if it may do so. */
static const char *refusal(const job *self) {
  const job *other = &jobs[self == jobs];
  if (self->has_trained) return NULL;
  if (other->own_folder == self->own_folder && other->has_trained) {
    seen.locked_out++;
    return "another job is saving";
  }
  if (newest(self->own_folder, false) <= self->newest_seen) return NULL;
  seen.foreign++;
  return self->newest_seen ? "another job has saved" : "another run's checkpoints";
}

static void train(job *self) {
  const char *error = refusal(self);
  float gradient = (float)(1 + pick(9));
  for (int i = 0; self->optimizer && i < LENGTH; i++) grads_of(self->optimizer, "w")[i] = gradient;
  if (self->optimizer) expect(halay_step(self->optimizer, NULL), error);
  if (error) return;
  self->has_trained = true;
  self->at.steps++;
  self->at.momentum = self->at.momentum / 2 + gradient;
  self->at.weight -= self->at.momentum;
}

/* A kill may come before or after the new checkpoint appears, and before or after an old one is
 * deleted. The model takes both outcomes from the disk. */
static void add_to_model(const job *self, bool is_killed) {
  folder *to = self->own_folder;
  to->all[to->count + 1] = (saved){self->at, self->run, .exists = true, .has_manifest = true};
  bool has_appeared = !is_killed || is_on_disk(to, to->count + 1);
  if (is_killed) ++*(has_appeared ? &seen.killed_after : &seen.killed_before);
  if (!has_appeared) return;
  int own = 0;
  for (int number = ++to->count; number > 0; number--) {
    saved *one = &to->all[number];
    if (!one->exists || !one->has_manifest || one->run != self->run || ++own <= KEEP) continue;
    one->exists = is_killed && is_on_disk(to, number);
    seen.pruned += !one->exists;
  }
}

static void save(job *self, bool is_killed) {
  const char *error = refusal(self);
  if (error) {
    if (self->optimizer) expect(halay_checkpoints_save(self->checkpoints), error);
    return;
  }
  self->has_trained = true;
  int killed_rank = pick(2) ? 0 : pick(ranks);
  int moment = 1 + pick(16);
  if (is_killed && rank == killed_rank) changes_left = moment;
  if (self->optimizer) {
    OK(halay_checkpoints_save(self->checkpoints));
    halay_status status = halay_checkpoints_wait(self->checkpoints);
    if (!is_killed) OK(status);
  }
  changes_left = -1;
  add_to_model(self, is_killed);
  if (is_killed) end(self);
}

static void damage(folder *in) {
  int number = newest(in, true) - (pick(4) == 0);
  bool hits_manifest = pick(3) == 0;
  int damage_kind = pick(3);
  if (number < 1 || !in->all[number].exists || in->all[number].is_damaged) return;
  in->all[number].is_damaged = true;
  in->all[number].has_manifest = !hits_manifest;
  if (rank != 0) return;
  glob_t found = {0};
  assert_int_equal(
      glob(path_of(in, number, hits_manifest ? "/manifest.json" : "/state*"), 0, NULL, &found), 0);
  const char *path = found.gl_pathv[found.gl_pathc - 1];
  if (damage_kind == 0) assert_int_equal(remove(path), 0);
  if (damage_kind == 1) assert_int_equal(truncate(path, 100), 0);
  if (damage_kind == 2) {
    FILE *file = fopen(path, "r+");
    fseek(file, -40, SEEK_END);
    fputs("damage", file);
    fclose(file);
  }
  globfree(&found);
}

static void act(job *self) {
  int choice = pick(20);
  if (!self->own_folder) {
    start(self);
    if (choice < 14) load_newest(self);
  } else if (choice < 5) {
    train(self);
  } else if (choice < 13) {
    save(self, choice >= 11);
  } else if (choice < 15) {
    load_by_path(self);
  } else if (choice < 17) {
    load_newest(self);
  } else if (choice < 18) {
    damage(self->own_folder);
  } else {
    end(self);
  }
  check_job(self);
}

static void ignore_line(void *user, halay_log_level level, const char *message) {
  (void)user;
  (void)level;
  (void)message;
}

TEST(no_sequence_loses_a_checkpoint_or_loads_the_wrong_one) {
  static const int first_ranks[MAX_RANKS] = {0, 1, 2, 3};
  for (int i = 0; i < JOBS * ranks; i++)
    if (rank <= i % ranks)
      OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .log = ignore_line,
                                     .ranks = first_ranks, .rank_count = i % ranks + 1},
                    &contexts[i / ranks][i % ranks]));
  for (int seed = 1; seed <= sequences; seed++) {
    random_state = (uint64_t)seed;
    for (folder *one = folders; one < folders + FOLDERS; one++) {
      *one = (folder){0};
      scratch_make(one->path);
    }
    for (int i = 0; i < ACTIONS; i++) {
      act(&jobs[pick(3) == 0]);
      MPI_Barrier(MPI_COMM_WORLD);
      for (int which = 0; which < FOLDERS && rank == 0; which++) check_folder(&folders[which]);
      MPI_Barrier(MPI_COMM_WORLD);
    }
    for (int i = 0; i < JOBS; i++) end(&jobs[i]);
    for (int i = 0; i < FOLDERS; i++) scratch_remove(folders[i].path);
  }
  for (int i = 0; i < JOBS * ranks; i++) OK(halay_shutdown(contexts[i / ranks][i % ranks]));
  assert_true(seen.fallbacks && seen.locked_out && seen.foreign && seen.pruned &&
              seen.killed_before && seen.killed_after);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(no_sequence_loses_a_checkpoint_or_loads_the_wrong_one)};
  sequences = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 20;
  return run_job(tests, COUNT(tests));
}
