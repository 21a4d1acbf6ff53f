/* Feeds the input to the file reader that its first byte selects. A checkpoint's checksums are
 * recomputed, so that the input gets past them. A reader may refuse the input, but must then give a
 * message and leave the state unchanged. */
#include "tests/fuzz/fuzz_readers.h"
#include "core/containers/hash.h"
#include "examples/train/idx.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest_file.h"

#include <halay/halay.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static halay_context *context;
static halay_optimizer *optimizer;
static halay_checkpoints *checkpoints;
static halay_sampler *sampler;
static halay_callbacks *callbacks;
static char folder[] = "fuzz-XXXXXX";
static char sound[PATH_MAX], altered[PATH_MAX], input[PATH_MAX];

static void must(bool content) {
  if (content) return;
  fprintf(stderr, "failed: %s\n", halay_last_error());
  abort();
}

#define MUST(call) must((call) == HALAY_OK)

void fuzz_end(void) {
  halay_callbacks_destroy(callbacks);
  halay_sampler_destroy(sampler);
  MUST(halay_shutdown(context));
  folder_remove(sound);
  folder_remove(altered);
  folder_remove(folder);
}

static void begin(void) {
  must(mkdtemp(folder));
  MUST(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .log_level = "error"}, &context));
  MUST(halay_optimizer_create(context, "adamw", NULL, &optimizer));
  MUST(halay_optimizer_add(optimizer, "w", HALAY_BF16, (int64_t[]){2, 3}, 2, NULL));
  MUST(halay_optimizer_add_variable(optimizer, "n", HALAY_I32, NULL, 0, NULL, NULL));
  MUST(halay_optimizer_commit(optimizer));
  MUST(halay_checkpoints_open(optimizer, folder, NULL, &checkpoints));
  MUST(halay_sampler_create(context, 10, 2, NULL, &sampler));
  MUST(halay_checkpoints_track_sampler(checkpoints, "s", sampler));
  MUST(halay_checkpoints_set_blob(checkpoints, "b", "xy", 2));
  MUST(halay_callbacks_create(optimizer, &callbacks));
  MUST(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  MUST(halay_checkpoints_save(checkpoints));
  MUST(halay_checkpoints_wait(checkpoints));
  MUST(path_join(folder, "checkpoint-000001-step-0", sound));
  MUST(path_join(folder, "altered", altered));
  MUST(path_join(folder, "input", input));
}

static void write_plainly(const char *path, const uint8_t *data, size_t bytes) {
  FILE *file = fopen(path, "wb");
  must(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

static void copy_listed_files(json_t *manifest, const char *replaced) {
  static const char *const content[] = {"model", "weights", "state", "state", "blobs", "blobs"};
  for (size_t i = 0; i < sizeof content / sizeof *content; i += 2) {
    char name[32];
    char from[PATH_MAX];
    char to[PATH_MAX];
    listed_file listed = {content[i + 1], 0, 0};
    bool is_replaced = replaced && strcmp(replaced, content[i]) == 0;
    snprintf(name, sizeof name, "%s.safetensors", content[i]);
    MUST(path_join(sound, name, from));
    MUST(path_join(altered, name, to));
    must(link(is_replaced ? input : from, to) == 0);
    if (!is_replaced) continue;
    MUST(hash_file(to, &listed.checksum, &listed.bytes));
    MUST(manifest_list_file(json_object_get(manifest, "files"), name, listed));
  }
}

/* Replaces the named file of the checkpoint by the input. NULL replaces the manifest. */
static halay_status load_altered(const char *replaced) {
  char path[PATH_MAX];
  json_t *manifest = NULL;
  MUST(path_join(sound, MANIFEST_FILE, path));
  TRY(json_file_read(replaced ? path : input, &manifest));
  folder_remove(altered);
  MUST(folder_make(altered));
  copy_listed_files(manifest, replaced);
  json_object_del(manifest, "checksum");
  char *text = NULL;
  char file[PATH_MAX];
  MUST(manifest_to_text(manifest, &text));
  MUST(path_join(altered, MANIFEST_FILE, file));
  MUST(file_write(file, text, strlen(text)));
  free(text);
  json_decref(manifest);
  return halay_checkpoints_load(checkpoints, altered, NULL);
}

static halay_status read_schedule(void) {
  halay_schedule *schedule = NULL;
  TRY(halay_schedule_load(input, 0, 0, &schedule));
  double lr = 0;
  for (int64_t step = 0; step < INT64_MAX / 64; step = 64 * step + 1)
    MUST(halay_schedule_rate(schedule, step, &lr));
  halay_schedule_destroy(schedule);
  return HALAY_OK;
}

static halay_status read_idx(int dimensions) {
  idx_file file;
  bool is_read = idx_read(input, dimensions, &file);
  if (is_read) hash_bytes(file.bytes, file.count * file.item_bytes, 0);
  free(file.bytes);
  return is_read ? HALAY_OK : HALAY_ERROR_FILE;
}

static halay_status run_reader(uint8_t which) {
  switch (which) {
  case 'C': return load_altered(NULL);
  case 'M': return load_altered("model");
  case 'S': return load_altered("state");
  case 'B': return load_altered("blobs");
  case 'W': return halay_optimizer_load_weights(optimizer, input, NULL);
  case 'J': return read_schedule();
  default: return read_idx(which == 'L' ? 1 : 3);
  }
}

static uint64_t digest_state(void) {
  uint64_t seed =
      (uint64_t)halay_optimizer_steps_taken(optimizer) + (uint64_t)halay_sampler_position(sampler);
  return hash_bytes(halay_param_data(halay_optimizer_param(optimizer, 0)), 6 * sizeof(uint16_t),
                    seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
  if (!context) begin();
  if (bytes == 0) return 0;
  write_plainly(input, data + 1, bytes - 1);
  uint64_t before = digest_state();
  uint64_t failures = failure_count();
  halay_status status = run_reader(data[0]);
  if (status != HALAY_OK) must(failure_count() > failures && digest_state() == before);
  if (status == HALAY_OK && data[0] == 'C') {
    halay_batch batch = {HALAY_BATCH_DEFAULTS};
    MUST(halay_sampler_next(sampler, &batch));
    if (batch.global_count > 0) MUST(halay_step(optimizer, NULL));
  }
  return 0;
}
