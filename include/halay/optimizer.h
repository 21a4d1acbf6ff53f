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
  const char *strategy;          /* "sharded" (default) or "replicated" */
  bool reproducible;             /* sum micro-batches and ranks in one fixed tree, on GPUs too */
  halay_compression compression; /* each rank rounds its gradients to this, to send them */
  size_t bucket_bytes; /* roughly the largest unit of communication; the default suits most */
} halay_optimizer_options;

#define HALAY_OPTIMIZER_DEFAULTS .size = sizeof(halay_optimizer_options)

/* `name` is "adamw", "lamb", "sgd" or a preset such as "timm/lamb". All ranks create their
 * optimizers in the same order. The context owns the result. */
HALAY_API halay_status halay_optimizer_create(halay_context *context, const char *name,
                                              const halay_optimizer_options *options,
                                              halay_optimizer **optimizer);

/* Collective, and optional: halay_shutdown does the same. Frees the optimizer with its groups and
 * tensors, but not memory that it adopted. On an error nothing is freed. NULL is ignored. */
HALAY_API halay_status halay_optimizer_destroy(halay_optimizer *optimizer);

HALAY_API halay_context *halay_optimizer_context(const halay_optimizer *optimizer);

/* ---- Hyperparameters: "lr", "weight_decay" and so on; flags are 0 or 1. They may change between
 * steps, and must then be equal on all ranks. */

/* Sets the value in every group. */
HALAY_API halay_status halay_optimizer_set(halay_optimizer *optimizer, const char *name,
                                           double value);
/* Reads the value of group 0. */
HALAY_API halay_status halay_optimizer_get(const halay_optimizer *optimizer, const char *name,
                                           double *value);
/* Replaces the list "no_decay" or "no_adapt": POSIX extended expressions, searched for in each
 * tensor's name. A pattern that matches only if case is ignored is an error, here or at the commit.
 */
HALAY_API halay_status halay_optimizer_set_patterns(halay_optimizer *optimizer,
                                                    const char *list_name,
                                                    const char *const *patterns, size_t count);

/* ---- Groups: each has its own hyperparameters. Group 0 always exists, and tensors start in it. */

/* The new group starts with group 0's values. */
HALAY_API halay_status halay_optimizer_add_group(halay_optimizer *optimizer, halay_group **group);
HALAY_API size_t halay_optimizer_group_count(const halay_optimizer *optimizer);
/* NULL if there is no such group. */
HALAY_API halay_group *halay_optimizer_group(const halay_optimizer *optimizer, size_t index);
HALAY_API halay_status halay_group_set(halay_group *group, const char *name, double value);
HALAY_API halay_status halay_group_get(const halay_group *group, const char *name, double *value);
/* Sets "lr" with momentum correction: the next update of "keras/sgd" multiplies its momentum by
 * new rate / old rate. The other optimizers need no correction and only take the rate. */
HALAY_API halay_status halay_group_set_lr_corrected(halay_group *group, double lr);

/* ---- Training. Tensors are added with the calls in param.h. */

/* Collective. Checks that all ranks hold the same model and hyperparameters, then gives zeroed
 * memory to the tensors added since the last commit. Earlier tensors keep their addresses and
 * their state. */
HALAY_API halay_status halay_optimizer_commit(halay_optimizer *optimizer);

/* Removes the tensors added since the last commit, for instance after it has refused them. Their
 * handles become invalid. */
HALAY_API halay_status halay_optimizer_roll_back(halay_optimizer *optimizer);

/* Collective. Gives every rank the root's weights, variables, optimizer state, update counts,
 * hyperparameter values and loss scale. */
HALAY_API halay_status halay_optimizer_broadcast(halay_optimizer *optimizer, int root);

/* Zeroes the gradients, for a backward pass that adds to them. Accumulated micro-batches stay. */
HALAY_API halay_status halay_zero_grad(halay_optimizer *optimizer);

/* Ends a micro-batch: moves the gradients into a float32 sum and leaves zeros in their place. The
 * next step adds that sum to whatever the gradients then hold, so the last micro-batch may skip
 * this call. */
HALAY_API halay_status halay_accumulate(halay_optimizer *optimizer);

/* Says that this rank's gradients for the next step, accumulated ones included, are a sum over
 * `weight` samples. That step divides by the total weight instead of by the number of ranks.
 * Either every rank gives a weight or none does. */
HALAY_API halay_status halay_set_sample_weight(halay_optimizer *optimizer, double weight);

/* Forgets the accumulated micro-batches and the sample weight, as a step would have. */
HALAY_API halay_status halay_discard_batch(halay_optimizer *optimizer);

typedef struct halay_step_report {
  size_t size;
  bool applied; /* false if skipped, if no tensor had a gradient, or if the sample weight was 0 */
  bool skipped; /* by a dynamic loss scale or by clipping, since a gradient was not finite */
  int64_t step; /* steps applied so far, with this one */
  double lr;    /* group 0's rate */
  double momentum;   /* group 0's SGD momentum after any correction; 0 for AdamW and LAMB */
  double grad_norm;  /* before clipping; NaN without "max_grad_norm" or a dynamic loss scale */
  double loss_scale; /* what this step divided by */
} halay_step_report;

#define HALAY_STEP_REPORT_DEFAULTS .size = sizeof(halay_step_report)

/* Collective. Averages the gradients, updates the weights, and returns once this rank holds the new
 * ones, or on a GPU once that is queued. The gradients are consumed: their contents are then
 * unspecified. After an error that leaves the context usable the step can be tried again: weights,
 * state, and any gradients not marked ready are as they were. `report` may be NULL; asking for it
 * is the same as calling halay_last_step_report.
 *
 * The exception is HALAY_ERROR_NOT_FINITE, for NaN or infinity that no dynamic loss scale skips,
 * which uses up the batch. With "max_grad_norm" a bad gradient changes nothing else. Otherwise the
 * weights are ruined, and steps and saves fail until a checkpoint is loaded. On a GPU a later step,
 * a save, halay_optimizer_destroy or halay_shutdown has that error, on all ranks alike. */
HALAY_API halay_status halay_step(halay_optimizer *optimizer, halay_step_report *report);

/* The report of the latest step. If it has a norm, this waits for the GPU to find that, and gives
 * HALAY_ERROR_NOT_FINITE once for a step that clipping dropped, unless another call has. */
HALAY_API halay_status halay_last_step_report(halay_optimizer *optimizer,
                                              halay_step_report *report);

/* How often halay_step has run, applied or not, before a checkpoint too; -1 for NULL. */
HALAY_API int64_t halay_optimizer_steps_taken(const halay_optimizer *optimizer);

/* For stopping early on one rank's say-so. After the step that follows any rank's request,
 * halay_should_stop is true on all ranks, until another step. */
HALAY_API halay_status halay_request_stop(halay_optimizer *optimizer);
HALAY_API bool halay_should_stop(const halay_optimizer *optimizer);

/* What this rank has set aside, in bytes, beyond weights and gradients. */
typedef struct halay_memory_report {
  size_t size;
  size_t state_bytes; /* with master weights, their scratch, and written state that is waiting */
  size_t accumulator_bytes;
  size_t staging_bytes; /* on the CPU, shared by all the context's optimizers */
} halay_memory_report;

#define HALAY_MEMORY_REPORT_DEFAULTS .size = sizeof(halay_memory_report)

HALAY_API halay_status halay_optimizer_memory(const halay_optimizer *optimizer,
                                              halay_memory_report *report);

#endif
