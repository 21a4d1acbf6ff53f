/* A run saves checkpoints to a folder, and resumes from them exactly: on any number of ranks, with
 * any strategy, on CPUs or GPUs. docs/checkpoints.md gives the file format. */
#ifndef HALAY_CHECKPOINTS_H
#define HALAY_CHECKPOINTS_H

#include <halay/optimizer.h>
#include <halay/sampler.h>

typedef struct halay_checkpoints halay_checkpoints;

typedef struct halay_checkpoints_options {
  size_t size;
  /* Makes SIGTERM and SIGUSR1 act as halay_request_stop. Halay replaces the program's handlers
   * permanently. */
  bool stops_on_signal;
  int64_t keep; /* how many of the run's newest checkpoints to keep; default: 3 */
  /* halay_checkpoints_save_if_due follows every_steps and every_seconds; default: every 600 s. */
  int64_t every_steps;
  bool loads_only; /* never save, so that the job may train from another run's folder */
  double every_seconds;
  /* If this is above 0 and halayrun may restart the job, halay_checkpoints_save_if_due also takes
   * snapshots, and halay_checkpoints_load resumes from them. A snapshot is a checkpoint in the
   * hosts' memory (docs/elastic.md). Only one of a job's halay_checkpoints may set this. */
  int64_t snapshot_every_steps;
} halay_checkpoints_options;

#define HALAY_CHECKPOINTS_DEFAULTS .size = sizeof(halay_checkpoints_options)

/* Collective. Creates the folder, which all ranks must share. The optimizer owns the result, and
 * can have only one folder. Any number of jobs may load from a folder, but a job's first step or
 * save claims it. That call fails if another job has claimed the folder, or if the folder has
 * checkpoints and this job has loaded none of them. A NULL `folder` serves for snapshots alone. */
HALAY_API halay_status halay_checkpoints_open(halay_optimizer *optimizer, const char *folder,
                                              const halay_checkpoints_options *options,
                                              halay_checkpoints **checkpoints);

/* Collective. Waits for the latest save, and frees `checkpoints`, so that the optimizer may open
 * another folder and another job may claim this one. On an error nothing is freed. The call fails
 * if a checkpoint callback has been given this handle. */
HALAY_API halay_status halay_checkpoints_close(halay_checkpoints *checkpoints);

/* Makes checkpoints save and restore the sampler's position, until the sampler is destroyed. */
HALAY_API halay_status halay_checkpoints_track_sampler(halay_checkpoints *checkpoints,
                                                       const char *name, halay_sampler *sampler);

/* Saves one of the program's settings, such as which data it reads. After a load, the first step or
 * save fails if the checkpoint has another value for that name. */
HALAY_API halay_status halay_checkpoints_require_same(halay_checkpoints *checkpoints,
                                                      const char *name, const char *value);
/* Lets this run differ from the loaded checkpoint in `name`: one of the program's settings, or
 * "reproducible", "compression", "loss scale", "sampler NAME", "callbacks", "weights" or
 * "steps". */
HALAY_API halay_status halay_checkpoints_allow_change(halay_checkpoints *checkpoints,
                                                      const char *name);

/* Blobs are the program's own bytes. A checkpoint saves rank 0's blobs, and a load gives them to
 * every rank. Setting a blob copies the bytes. Getting one gives memory that is valid until the
 * blob is next set or loaded, or NULL and 0 if there is no such blob. */
HALAY_API halay_status halay_checkpoints_set_blob(halay_checkpoints *checkpoints, const char *name,
                                                  const void *data, size_t bytes);
HALAY_API halay_status halay_checkpoints_get_blob(const halay_checkpoints *checkpoints,
                                                  const char *name, const void **data,
                                                  size_t *bytes);

/* Collective, between batches. Waits for the previous save, copies this rank's shard in memory, and
 * returns while a thread writes the copy. If the previous save failed, this call returns that error
 * instead of saving, unless halay_should_stop is true. */
HALAY_API halay_status halay_checkpoints_save(halay_checkpoints *checkpoints);
/* Collective, after each step. Saves when the options make a save due. If halay_should_stop is
 * true, saves and waits. While any rank is in halay_join, a save is put off until the join ends. */
HALAY_API halay_status halay_checkpoints_save_if_due(halay_checkpoints *checkpoints);
/* Whether halay_checkpoints_save_if_due would save or take a snapshot now. All ranks get the same
 * answer. */
HALAY_API bool halay_checkpoints_is_due(const halay_checkpoints *checkpoints);
/* Collective. Waits until the latest save is complete on disk, and returns that save's status.
 * halay_optimizer_destroy and halay_shutdown also wait for it. */
HALAY_API halay_status halay_checkpoints_wait(halay_checkpoints *checkpoints);

/* Collective, after the commit. Loads the checkpoint at `path`, or the folder's newest whole one if
 * `path` is NULL. An empty folder sets `*was_found` to false, or is an error if `was_found` is
 * NULL. After any error that leaves the context usable, nothing has changed. */
HALAY_API halay_status halay_checkpoints_load(halay_checkpoints *checkpoints, const char *path,
                                              bool *was_found);

/* ---- Attachments, for a framework that keeps the model and further state in tensors of its own.
 * The next two calls save and load those tensors in place of the optimizer's weights and
 * variables. */

/* Any other value in a tensor of floats fails the save, so that it cannot replace a good one. */
typedef enum halay_allowed_values {
  HALAY_ALLOW_FINITE = 0,
  HALAY_ALLOW_INFINITY = 1,
  HALAY_ALLOW_NAN = 2 /* and infinity */
} halay_allowed_values;

typedef struct halay_attachment {
  size_t size;
  const char *name; /* unique among all ranks' attachments */
  halay_dtype dtype;
  int ndim;
  const int64_t *shape;
  bool is_weights; /* goes into the model's files, which other tools read */
  halay_allowed_values allowed;
  int rank;         /* the rank that saves it; rank 0 must also list the other ranks' weights */
  const void *data; /* dense, on the host or on the context's GPU */
} halay_attachment;

#define HALAY_ATTACHMENT_DEFAULTS .size = sizeof(halay_attachment)

/* Collective. As halay_checkpoints_save. The attachments are copied before the call returns. */
HALAY_API halay_status halay_checkpoints_save_attached(halay_checkpoints *checkpoints,
                                                       const halay_attachment *attachments,
                                                       size_t count);
/* Collective. As halay_checkpoints_save_if_due. */
HALAY_API halay_status halay_checkpoints_save_attached_if_due(halay_checkpoints *checkpoints,
                                                              const halay_attachment *attachments,
                                                              size_t count);
/* Collective, between batches. Takes a snapshot now, or does nothing unless halayrun may restart
 * the job. If `attachments` is NULL, the snapshot has the optimizer's own weights. When the hosts
 * are about to change, halayrun ends the process during this call. */
HALAY_API halay_status halay_checkpoints_snapshot(halay_checkpoints *checkpoints,
                                                  const halay_attachment *attachments,
                                                  size_t count);

/* Both functions run on every rank, inside the load, and must not call Halay's collectives. */
typedef struct halay_attachment_reader {
  size_t size;
  /* Returns host memory to read the attachment into, or NULL to leave it out. `attachment` has no
   * `data`, `allowed` or `rank`. */
  void *(*get_buffer)(void *user, const halay_attachment *attachment);
  /* Runs once a whole checkpoint's attachments are read. An error, from halay_fail, ends the load
   * on all ranks with nothing changed. */
  halay_status (*check)(void *user);
  void *user;
} halay_attachment_reader;

#define HALAY_ATTACHMENT_READER_DEFAULTS .size = sizeof(halay_attachment_reader)

/* Collective. As halay_checkpoints_load, but `reader` decides whether the checkpoint is this
 * model's, and the hyperparameters and the loss scale stay as they are. A parameter that the
 * checkpoint lacks gets fresh state, and the state of any that the optimizer lacks is left out. An
 * optimizer with no parameters gets only the step counts. */
HALAY_API halay_status halay_checkpoints_load_attached(halay_checkpoints *checkpoints,
                                                       const char *path,
                                                       const halay_attachment_reader *reader,
                                                       bool *was_found);

/* ---- Going back within one process, for a framework that keeps its own copy of the weights. */

/* Collective, between batches. Copies the optimizer state that this rank holds, and the update and
 * step counts, to host memory. The copy replaces any earlier one. */
HALAY_API halay_status halay_optimizer_stash_state(halay_optimizer *optimizer);
/* Collective, between batches. Puts that copy back, even after a step that was not finite. The
 * weights, the hyperparameters and the loss scale stay as they are. */
HALAY_API halay_status halay_optimizer_restore_state(halay_optimizer *optimizer);

/* ---- Pretrained weights. */

typedef struct halay_weights_options {
  size_t size;
  bool allows_missing; /* the file may lack some tensors, but not all; those keep their values */
  const char *prefix;  /* a prefix of the file's names, such as "module." */
  /* If true, the file may have more layers than the model, or more tensors in a layer. The field is
   * not a bool, because the struct would then end in padding. */
  int64_t allows_extra;
} halay_weights_options;

#define HALAY_WEIGHTS_DEFAULTS .size = sizeof(halay_weights_options)

/* Collective, after the commit. Loads weights and variables by name, converting floats. `path` is a
 * safetensors file, an index of shards, or a folder with model.safetensors or, failing that,
 * model.safetensors.index.json. docs/checkpoints.md says how names are matched. After any error
 * that leaves the context usable, nothing has changed. */
HALAY_API halay_status halay_optimizer_load_weights(halay_optimizer *optimizer, const char *path,
                                                    const halay_weights_options *options);

#endif
