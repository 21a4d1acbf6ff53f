/* An optimizer holds a model's tensors, averages their gradients and updates them. */
#ifndef HALAY_OPTIMIZER_H
#define HALAY_OPTIMIZER_H

#include <halay/context.h>
#include <halay/dtype.h>
#include <stdbool.h>

typedef struct halay_optimizer halay_optimizer;
typedef struct halay_group halay_group;

typedef struct halay_optimizer_options {
  size_t size;
  const char *strategy;          /* "auto" (default), "sharded", "hybrid" or "replicated" */
  bool reproducible;             /* sum micro-batches and ranks in one fixed tree, on GPUs too */
  halay_compression compression; /* each rank rounds its gradients to this type to send them */
  size_t bucket_bytes; /* the rough size of a gradient bucket; the default suits most models */
  int64_t borrows_gradients; /* if not 0, see halay_optimizer_set_gradients */
} halay_optimizer_options;

#define HALAY_OPTIMIZER_DEFAULTS .size = sizeof(halay_optimizer_options)

/* `name` is "adamw", "adam", "lamb", "muon", "sgd" or another preset, such as "timm/lamb". All
 * ranks must create their optimizers in the same order. The context owns the optimizer. */
HALAY_API halay_status halay_optimizer_create(halay_context *context, const char *name,
                                              const halay_optimizer_options *options,
                                              halay_optimizer **optimizer);

/* Reads a preset's default for a hyperparameter. NaN means that the program must set it. */
HALAY_API halay_status halay_preset_get(const char *preset_name, const char *name, double *value);

/* Collective. Frees the optimizer with its groups and tensors, but not the memory that it adopted.
 * halay_shutdown does this too. On an error nothing is freed. NULL is ignored. */
HALAY_API halay_status halay_optimizer_destroy(halay_optimizer *optimizer);

HALAY_API halay_context *halay_optimizer_context(const halay_optimizer *optimizer);
/* The strategy in use. The first commit replaces "auto" with "sharded" or "hybrid". */
HALAY_API const char *halay_optimizer_strategy(const halay_optimizer *optimizer);

/* ---- Hyperparameters, such as "lr" and "weight_decay"; docs/numerics.md lists them. You may
 * change them between steps, but they must be equal on all ranks at each step. */

/* Sets the value in every group whose algorithm has such a hyperparameter. */
HALAY_API halay_status halay_optimizer_set(halay_optimizer *optimizer, const char *name,
                                           double value);
/* Reads the value of the first such group. */
HALAY_API halay_status halay_optimizer_get(const halay_optimizer *optimizer, const char *name,
                                           double *value);
/* Replaces the list "no_decay" or "no_adapt" with POSIX extended regular expressions, which are
 * searched for in each tensor's name. A pattern that matches only if case is ignored is an error,
 * in this call or at the commit. */
HALAY_API halay_status halay_optimizer_set_patterns(halay_optimizer *optimizer,
                                                    const char *list_name,
                                                    const char *const *patterns, size_t count);

/* ---- Groups have hyperparameters of their own. Group 0 always exists, and tensors start in it. */

/* The new group starts with group 0's algorithm, values and schedule. */
HALAY_API halay_status halay_optimizer_add_group(halay_optimizer *optimizer, halay_group **group);
/* Adds a group with another preset's algorithm and values, such as "adamw" for the tensors that
 * "muon" cannot take. It starts with group 0's schedule. The limits on the gradient norm and the
 * name patterns stay the optimizer's. Move tensors into the group before you commit them. */
HALAY_API halay_status halay_optimizer_add_preset_group(halay_optimizer *optimizer,
                                                        const char *name, halay_group **group);
HALAY_API size_t halay_optimizer_group_count(const halay_optimizer *optimizer);
/* NULL if there is no such group. */
HALAY_API halay_group *halay_optimizer_group(const halay_optimizer *optimizer, size_t index);
HALAY_API halay_status halay_group_set(halay_group *group, const char *name, double value);
HALAY_API halay_status halay_group_get(const halay_group *group, const char *name, double *value);
/* Sets "lr" with momentum correction: the next update of "keras/sgd" multiplies its momentum by new
 * rate / old rate. The other optimizers need no correction, so for them this only sets "lr". */
HALAY_API halay_status halay_group_set_lr_corrected(halay_group *group, double lr);

/* ---- Training. Tensors are added with the calls in param.h. */

/* Collective. Checks that all ranks have the same model and hyperparameters, then allocates zeroed
 * memory for the tensors added since the last commit. Earlier tensors keep their addresses and
 * their state. */
HALAY_API halay_status halay_optimizer_commit(halay_optimizer *optimizer);

/* Removes the tensors added since the last commit, for example after a commit has refused them.
 * Their handles become invalid. */
HALAY_API halay_status halay_optimizer_roll_back(halay_optimizer *optimizer);

/* Collective. Gives every rank the root's weights, variables, optimizer state, update counts,
 * hyperparameter values and loss scale. */
HALAY_API halay_status halay_optimizer_broadcast(halay_optimizer *optimizer, int root);

/* Zeroes the gradients, for a backward pass that adds to them. Accumulated micro-batches stay. */
HALAY_API halay_status halay_zero_grad(halay_optimizer *optimizer);

/* Ends a micro-batch: adds the gradients to a float32 accumulator, and zeroes them. The next step
 * adds the accumulator to whatever the gradients then hold, so you may skip this call after the
 * last micro-batch. */
HALAY_API halay_status halay_accumulate(halay_optimizer *optimizer);

/* For a `reproducible` optimizer, on every rank, before a batch's first halay_accumulate. Says that
 * the global batch has `total` micro-batches, of which each rank in turn computes ceil(total /
 * ranks) until none is left. The step then gives the same bits on any number of ranks. */
HALAY_API halay_status halay_set_micro_batches(halay_optimizer *optimizer, int64_t total);

/* Says that this rank's gradients for the next step, including accumulated ones, are a sum over
 * `weight` samples. That step divides by the ranks' total weight instead of by the number of ranks.
 * Either every rank gives a weight or none does. */
HALAY_API halay_status halay_set_sample_weight(halay_optimizer *optimizer, double weight);

/* Discards the accumulated micro-batches and the sample weight without taking a step. */
HALAY_API halay_status halay_discard_batch(halay_optimizer *optimizer);

/* Makes the next step change nothing on any rank, and count as skipped. One rank may call this
 * alone, at any point of a batch, and must then call halay_step as usual. */
HALAY_API halay_status halay_skip_batch(halay_optimizer *optimizer);

typedef struct halay_step_report {
  size_t size;
  bool applied; /* false if skipped, if no tensor had a gradient, or if the sample weight was 0 */
  bool skipped; /* by halay_skip_batch, "skip_grad_norm", a dynamic loss scale or clipping */
  int64_t step; /* the number of steps applied so far, including this one */
  double lr;    /* group 0's rate */
  double momentum;   /* group 0's SGD momentum after any correction; otherwise 0 */
  double grad_norm;  /* before clipping; NaN without a limit on it or a dynamic loss scale */
  double loss_scale; /* the scale that this step divided by */
} halay_step_report;

#define HALAY_STEP_REPORT_DEFAULTS .size = sizeof(halay_step_report)

/* Collective. Averages the gradients and updates the weights. The call returns once this rank has
 * the new weights, or on a GPU once the work is queued. The gradients' contents are then
 * unspecified. `report` may be NULL; passing one is the same as calling halay_last_step_report.
 *
 * After an error that leaves the context usable, you may try the step again, because the weights,
 * the state and any gradients not marked ready are unchanged. The exception is
 * HALAY_ERROR_NOT_FINITE, for NaN or infinity that no dynamic loss scale skips, which uses up the
 * batch. With "max_grad_norm", a bad gradient changes nothing else. Otherwise the weights are
 * ruined, and steps and saves fail until you load a checkpoint. On a GPU, a later step, a save,
 * halay_optimizer_destroy or halay_shutdown returns that error, the same call on all ranks. */
HALAY_API halay_status halay_step(halay_optimizer *optimizer, halay_step_report *report);

/* Gives the latest step's report. If the step computes a gradient norm, this call waits for the GPU
 * to finish the norm. If clipping skipped the step, this call returns HALAY_ERROR_NOT_FINITE,
 * unless some call has already returned that error. */
HALAY_API halay_status halay_last_step_report(halay_optimizer *optimizer,
                                              halay_step_report *report);

/* The number of steps taken, applied or not, including those before a resume; -1 for NULL. */
HALAY_API int64_t halay_optimizer_steps_taken(const halay_optimizer *optimizer);

/* Any one rank may request a stop. After the next step, halay_should_stop is true on all ranks, and
 * stays true until another step. */
HALAY_API halay_status halay_request_stop(halay_optimizer *optimizer);
HALAY_API bool halay_should_stop(const halay_optimizer *optimizer);

/* The memory that this rank has allocated beyond the weights and gradients. */
typedef struct halay_memory_report {
  size_t size;
  size_t state_bytes; /* with master weights, all scratch, and copies of slots that you wrote */
  size_t accumulator_bytes;
  size_t staging_bytes; /* on the CPU, shared by all the context's optimizers */
} halay_memory_report;

#define HALAY_MEMORY_REPORT_DEFAULTS .size = sizeof(halay_memory_report)

HALAY_API halay_status halay_optimizer_memory(const halay_optimizer *optimizer,
                                              halay_memory_report *report);

#endif
