/* A folder of checkpoints, from which a run goes on exactly as it would have: on any number of
 * ranks, with either strategy, on either device. docs/checkpoints.md has the format. */
#ifndef HALAY_CHECKPOINTS_H
#define HALAY_CHECKPOINTS_H

#include <halay/optimizer.h>
#include <halay/sampler.h>

typedef struct halay_checkpoints halay_checkpoints;

typedef struct halay_checkpoints_options {
  size_t size;
  /* SIGUSR1 on any rank acts as halay_request_stop. The program's handler is replaced for good. */
  bool stops_on_signal;
  int64_t keep; /* how many of the run's newest; default: 3 */
  /* For halay_checkpoints_save_if_due, with every_seconds. With neither it saves every 600 s. */
  int64_t every_steps;
  bool loads_only; /* the job never saves, so it may train on a folder that is not its own */
  double every_seconds;
} halay_checkpoints_options;

#define HALAY_CHECKPOINTS_DEFAULTS .size = sizeof(halay_checkpoints_options)

/* Collective. Makes the folder, which all ranks share. The optimizer owns the result, and has at
 * most one. Any number of jobs may load from a folder. The first step or save claims it for this
 * job, and fails if another job has it, or if it has checkpoints and none of them was loaded. */
HALAY_API halay_status halay_checkpoints_open(halay_optimizer *optimizer, const char *folder,
                                              const halay_checkpoints_options *options,
                                              halay_checkpoints **checkpoints);

/* Saves and restores the sampler's place too, for as long as it lives. */
HALAY_API halay_status halay_checkpoints_track_sampler(halay_checkpoints *checkpoints,
                                                       const char *name, halay_sampler *sampler);

/* Saves a setting of the program's, such as which data it reads. After a load, the first step or
 * save fails if the checkpoint has another value. Both texts are copied. */
HALAY_API halay_status halay_checkpoints_require_same(halay_checkpoints *checkpoints,
                                                      const char *name, const char *value);
/* Lets this run differ from the checkpoint that it loads, in the thing that the error names: such a
 * setting, "reproducible", "compression", "loss scale", "sampler NAME", "callbacks", "weights" or
 * "steps". */
HALAY_API halay_status halay_checkpoints_allow_change(halay_checkpoints *checkpoints,
                                                      const char *name);

/* Blobs are the program's own bytes. Rank 0's are saved, and a load gives them to every rank. The
 * first call copies. The second gives NULL and 0 if there is no such blob, and otherwise memory
 * that is valid until that blob is next set or loaded. */
HALAY_API halay_status halay_checkpoints_set_blob(halay_checkpoints *checkpoints, const char *name,
                                                  const void *data, size_t bytes);
HALAY_API halay_status halay_checkpoints_get_blob(const halay_checkpoints *checkpoints,
                                                  const char *name, const void **data,
                                                  size_t *bytes);

/* Collective, between batches. Waits for the previous save, copies this rank's shard in memory, and
 * returns while a thread writes it. If the previous save failed, returns that error instead, unless
 * halay_should_stop. */
HALAY_API halay_status halay_checkpoints_save(halay_checkpoints *checkpoints);
/* Collective, after each step. Saves as the options say; and if halay_should_stop, saves and waits.
 * While some rank has joined, it leaves the save for the first call after halay_join. */
HALAY_API halay_status halay_checkpoints_save_if_due(halay_checkpoints *checkpoints);
/* Whether that call would save now, so that blobs can be set first. All ranks get one answer. */
HALAY_API bool halay_checkpoints_is_due(const halay_checkpoints *checkpoints);
/* Collective. Returns once the latest save is on disk and in place, or with its error. Destroying
 * the optimizer and halay_shutdown do this too. */
HALAY_API halay_status halay_checkpoints_wait(halay_checkpoints *checkpoints);

/* Collective, after the commit. Loads the one checkpoint at `path`, or for NULL the folder's
 * newest whole one. If the folder has none, `was_found` becomes false; with that NULL, it is an
 * error. On any error that leaves the context usable, nothing has changed. */
HALAY_API halay_status halay_checkpoints_load(halay_checkpoints *checkpoints, const char *path,
                                              bool *was_found);

typedef struct halay_weights_options {
  size_t size;
  bool allows_missing; /* tensors that the file lacks stay as they are, if it has any */
  const char *prefix;  /* what the file's names have in front, such as "module." */
  /* If true, the file may have more layers than the model, or more tensors in one. It is not a
   * bool, since the struct would then end in padding. */
  int64_t allows_extra;
} halay_weights_options;

#define HALAY_WEIGHTS_DEFAULTS .size = sizeof(halay_weights_options)

/* Collective, after the commit. Sets the weights and variables, by name, from a safetensors file,
 * from an index of shards, or from a folder: its model.safetensors if it has one, or else its
 * model.safetensors.index.json. Floats are converted. docs/checkpoints.md says how names are
 * matched. On any error that leaves the context usable, nothing has changed. */
HALAY_API halay_status halay_optimizer_load_weights(halay_optimizer *optimizer, const char *path,
                                                    const halay_weights_options *options);

#endif
