/* A model's named tensors: trained parameters, and variables that are only broadcast. */
#ifndef HALAY_PARAM_H
#define HALAY_PARAM_H

#include <halay/dtype.h>
#include <halay/optimizer.h>

#define HALAY_MAX_DIMS 16
#define HALAY_MAX_NAME_BYTES 1024

typedef struct halay_param halay_param;

/* All ranks must add the same tensors, with the same calls in the same order, and then commit.
 * Tensors are dense, and `ndim` 0 means a scalar. The optimizer owns the handle, and `param` may be
 * NULL. A gradient has its parameter's type. For a 16-bit parameter, Halay updates float32 master
 * weights and rounds them into the parameter. */

/* Adds a parameter in Halay's memory. This is fastest, because a host's ranks read it in place. */
HALAY_API halay_status halay_optimizer_add(halay_optimizer *optimizer, const char *name,
                                           halay_dtype dtype, const int64_t *shape, int ndim,
                                           halay_param **param);

/* Adds a parameter in the caller's memory, which must outlive the optimizer and must not overlap
 * another tensor. */
HALAY_API halay_status halay_optimizer_adopt(halay_optimizer *optimizer, const char *name,
                                             halay_dtype dtype, const int64_t *shape, int ndim,
                                             void *data, void *grad, halay_param **param);

/* Adds a variable, such as batch-norm statistics, in the caller's `data`, or in Halay's memory if
 * `data` is NULL. Steps do not change a variable, and it may differ between ranks. */
HALAY_API halay_status halay_optimizer_add_variable(halay_optimizer *optimizer, const char *name,
                                                    halay_dtype dtype, const int64_t *shape,
                                                    int ndim, void *data, halay_param **param);

/* Find a tensor by name, or by its index in the order of adding. NULL means no such tensor. */
HALAY_API halay_param *halay_optimizer_find(const halay_optimizer *optimizer, const char *name);
HALAY_API halay_param *halay_optimizer_param(const halay_optimizer *optimizer, size_t index);
HALAY_API size_t halay_optimizer_param_count(const halay_optimizer *optimizer);

HALAY_API const char *halay_param_name(const halay_param *param);
/* The number of elements; -1 for NULL. */
HALAY_API int64_t halay_param_length(const halay_param *param);

/* Halay's memory is 64-byte aligned, exists from the commit on, and never moves. Before the commit,
 * and for a variable's gradient, these calls return NULL and set halay_last_error(). */
HALAY_API void *halay_param_data(const halay_param *param);
HALAY_API void *halay_param_grad(const halay_param *param);

/* A hold keeps a committed parameter's weights and gradient allocated after the optimizer and the
 * context are gone, for a garbage-collected language whose arrays may outlive them. Holds work only
 * on Halay's memory on the CPU. Any thread may release a hold at any time, and NULL is ignored.
 * Tensors of one type and one commit are freed together. */
typedef struct halay_hold halay_hold;
HALAY_API halay_status halay_param_hold(halay_param *param, halay_hold **hold);
HALAY_API void halay_hold_release(halay_hold *hold);

/* After its commit, a tensor can move only among groups of one algorithm. */
HALAY_API halay_status halay_param_set_group(halay_param *param, halay_group *group);

/* Says whether this rank's backward pass writes the gradient, until you call this again; at first
 * it does. A rank without the gradient contributes zeros. If no rank has the gradient, the
 * parameter is frozen: its weights, state and update count do not change. */
HALAY_API halay_status halay_param_set_has_grad(halay_param *param, bool has_grad);

/* ---- Borrowed gradients, for a framework that allocates new ones in every backward pass. With the
 * option `borrows_gradients`, Halay has no memory for gradients and never writes to them. Adopt
 * tensors with a NULL `grad`, and accumulate in the framework: halay_accumulate and halay_zero_grad
 * are refused. The next two calls take `count` tensors from the index `first` on, in the order of
 * adding, and ignore the entries of variables. */

/* Gives the addresses of the gradients for the next step, which forgets them as it ends. NULL means
 * that this rank has no gradient, as does giving no address. */
HALAY_API halay_status halay_optimizer_set_gradients(halay_optimizer *optimizer, size_t first,
                                                     size_t count, const void *const *gradients);
/* Says that the framework has moved adopted weights. If any gradient is marked ready, this call
 * waits for the GPU. */
HALAY_API halay_status halay_optimizer_set_weights(halay_optimizer *optimizer, size_t first,
                                                   size_t count, void *const *weights);
/* Says that the next step's gradients are probably the same on all ranks, as after an allreduce. If
 * every rank says so, a step across hosts compares checksums of the gradients, and skips the
 * reduction if they match. The comparison waits for the GPU. `reproducible` ignores this call. */
HALAY_API halay_status halay_expect_equal_gradients(halay_optimizer *optimizer);

/* Optional. Says that this step's gradient is final, so that it can travel between GPUs or hosts
 * while the backward pass goes on. Call it once for each tensor, in the last micro-batch, even for
 * a tensor with no gradient. Ranks may call it in any order, or not at all. Afterwards you must not
 * touch the gradient, and only a step can end the batch. To drop the batch, call halay_skip_batch
 * before that step. */
HALAY_API halay_status halay_param_ready(halay_param *param);
/* Collective, for borrowed gradients. Forgets their addresses, their ready marks and the sample
 * weight. Call it if another backward pass has followed halay_param_ready. */
HALAY_API halay_status halay_withdraw_gradients(halay_optimizer *optimizer);

/* Call this for each tensor whose weights you write between steps. The next step then checks that
 * all ranks have the same weights in those tensors, and updates the master weights to match.
 * halay_upload marks what it writes, as do the calls in loss_scale.h if given the context. An
 * unmarked write is kept too, but is not checked, and reaches the master weights only with the
 * tensor's next update. */
HALAY_API halay_status halay_param_mark_written(halay_param *param);

/* ---- Optimizer state. The slots are "m" and "v" for AdamW, Adam and LAMB, and "m" for SGD and
 * Muon. A 16-bit parameter also has "master", and writing that slot sets its weights too. `values`
 * is host memory, and `length` is the tensor's number of elements.
 *
 * Before the next step or read, either all ranks must write the same values, or the rank that wrote
 * must be the root of a broadcast. Until then, a rank that wrote keeps a whole copy of the slot;
 * reading the slot frees that copy. */

/* Collective. Gives every rank the whole slot, however it is sharded. */
HALAY_API halay_status halay_param_read_state(halay_param *param, const char *slot, float *values,
                                              int64_t length);
HALAY_API halay_status halay_param_write_state(halay_param *param, const char *slot,
                                               const float *values, int64_t length);

/* The number of updates that this parameter has had, which bias correction uses; -1 on an error. */
HALAY_API int64_t halay_param_update_count(const halay_param *param);
HALAY_API halay_status halay_param_set_update_count(halay_param *param, int64_t count);

#endif
