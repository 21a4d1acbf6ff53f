/* A model's named tensors: trained parameters, and variables that are only broadcast. */
#ifndef HALAY_PARAM_H
#define HALAY_PARAM_H

#include <halay/dtype.h>
#include <halay/optimizer.h>

#define HALAY_MAX_DIMS 16
#define HALAY_MAX_NAME_BYTES 1024

typedef struct halay_param halay_param;

/* All ranks add the same tensors in the same way and order, then commit. Tensors are dense; with
 * `ndim` 0 a tensor is one number. The optimizer owns the handle, and `param` may be NULL.
 *
 * A gradient has its parameter's type. A 16-bit parameter is updated in float32 master weights, and
 * holds their rounding. */

/* A parameter in Halay's memory, which is the fastest: ranks on one host read it in place. */
HALAY_API halay_status halay_optimizer_add(halay_optimizer *optimizer, const char *name,
                                           halay_dtype dtype, const int64_t *shape, int ndim,
                                           halay_param **param);

/* A parameter in the caller's memory, which must outlive the optimizer and overlap no other
 * tensor's. */
HALAY_API halay_status halay_optimizer_adopt(halay_optimizer *optimizer, const char *name,
                                             halay_dtype dtype, const int64_t *shape, int ndim,
                                             void *data, void *grad, halay_param **param);

/* A variable, such as batch-norm statistics: in the caller's `data`, or in Halay's memory if that
 * is NULL. Steps leave it alone, and it may differ between ranks. */
HALAY_API halay_status halay_optimizer_add_variable(halay_optimizer *optimizer, const char *name,
                                                    halay_dtype dtype, const int64_t *shape,
                                                    int ndim, void *data, halay_param **param);

/* Tensors by name, or in the order they were added. NULL if there is no such tensor. */
HALAY_API halay_param *halay_optimizer_find(const halay_optimizer *optimizer, const char *name);
HALAY_API halay_param *halay_optimizer_param(const halay_optimizer *optimizer, size_t index);
HALAY_API size_t halay_optimizer_param_count(const halay_optimizer *optimizer);

HALAY_API const char *halay_param_name(const halay_param *param);
/* The number of elements; -1 for NULL. */
HALAY_API int64_t halay_param_length(const halay_param *param);

/* Halay's memory is 64-byte aligned, exists from the commit on and never moves. Before the commit,
 * and for a variable's gradient, these return NULL and set halay_last_error(). */
HALAY_API void *halay_param_data(const halay_param *param);
HALAY_API void *halay_param_grad(const halay_param *param);

/* Keeps a committed parameter's weights and gradient valid past its optimizer and context, for a
 * language whose arrays end when they please. Only for Halay's memory on the CPU. Any thread may
 * release a hold, at any time; NULL is ignored. Tensors of one type and commit are freed together.
 */
typedef struct halay_hold halay_hold;
HALAY_API halay_status halay_param_hold(halay_param *param, halay_hold **hold);
HALAY_API void halay_hold_release(halay_hold *hold);

HALAY_API halay_status halay_param_set_group(halay_param *param, halay_group *group);

/* Says whether this rank's backward pass writes the gradient, from now until the next such call
 * (at first it does). If not, this rank contributes zeros. A parameter that no rank has a gradient
 * for is frozen: its weights, state and update count stay as they are. */
HALAY_API halay_status halay_param_set_has_grad(halay_param *param, bool has_grad);

/* Optional. Says that this step's gradient is final, so that it can travel between GPUs or hosts
 * while the backward pass goes on. Call it once for each tensor, on the last micro-batch, whether
 * or not the tensor has a gradient. Ranks may call it in any order, or not at all. The gradient is
 * then Halay's, and only a step can end the batch: to drop it, give a sample weight of 0 on every
 * rank. */
HALAY_API halay_status halay_param_ready(halay_param *param);

/* Call this for each tensor whose weights you write between steps. The next step then checks that
 * all ranks hold the same weights in those tensors, and the master weights follow them.
 * halay_upload does it for you, as does a call of loss_scale.h that is given the context. Without a
 * mark, master weights follow only a write that shows in the first 16 of every 2,048 weights. */
HALAY_API halay_status halay_param_mark_written(halay_param *param);

/* ---- Optimizer state. The slots are "m" and "v" for AdamW and LAMB, "m" for SGD, and
 * "master" for a 16-bit parameter, whose weights follow what is written there. `values` is
 * host memory, and `length` the tensor's number of elements. What one rank writes must reach the
 * others before the next step or read: either all ranks write the same, or the writer is the root
 * of a broadcast. Until then the writer holds a whole copy of the slot; reading the slot back frees
 * it. */

/* Collective. Gives every rank the whole slot, however it is sharded. */
HALAY_API halay_status halay_param_read_state(halay_param *param, const char *slot, float *values,
                                              int64_t length);
HALAY_API halay_status halay_param_write_state(halay_param *param, const char *slot,
                                               const float *values, int64_t length);

/* How many updates this parameter has had, which drives its bias correction; -1 on an error. */
HALAY_API int64_t halay_param_update_count(const halay_param *param);
HALAY_API halay_status halay_param_set_update_count(halay_param *param, int64_t count);

#endif
