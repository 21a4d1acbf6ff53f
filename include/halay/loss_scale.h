/* A loss scale keeps small 16-bit gradients from vanishing. The program multiplies its loss by the
 * scale before the backward pass, and the step divides by it again, in float32. */
#ifndef HALAY_LOSS_SCALE_H
#define HALAY_LOSS_SCALE_H

#include <halay/optimizer.h>

typedef enum halay_scale_mode {
  HALAY_SCALE_NONE = 0,
  HALAY_SCALE_STATIC = 1, /* an overflow is an error, as it is without a scale */
  HALAY_SCALE_DYNAMIC = 2 /* all ranks skip a step that overflows, and the scale adapts */
} halay_scale_mode;

typedef struct halay_loss_scale {
  size_t size;
  halay_scale_mode mode;
  double scale; /* rounded to float32; default for a dynamic scale: 32768 */

  /* The remaining fields are for a dynamic scale. */
  int64_t counter;   /* finite steps since the scale last changed */
  int64_t period;    /* the scale grows after this many finite steps; default: 2000 */
  double factor;     /* the scale grows, or shrinks after an overflow, by this; default: 2 */
  double min_scale;  /* the scale never falls below this; default: 1 */
  int64_t max_skips; /* skips in a row at min_scale before an overflow is an error; default: 10 */
} halay_loss_scale;

#define HALAY_LOSS_SCALE_DEFAULTS .size = sizeof(halay_loss_scale)

/* Call this between batches, with the same values on all ranks. NULL removes the scale. */
HALAY_API halay_status halay_optimizer_set_loss_scale(halay_optimizer *optimizer,
                                                      const halay_loss_scale *scale);
/* Gives the scale for the next backward pass. With a dynamic scale, this call waits until the GPU
 * has checked the latest step for overflow, so queue the forward pass first. */
HALAY_API halay_status halay_optimizer_get_loss_scale(halay_optimizer *optimizer,
                                                      halay_loss_scale *scale);

/* ---- Building blocks, for a loop that does its own loss scaling. */

/* Fills in the defaults, and updates a dynamic scale for one step that was finite or not. */
HALAY_API halay_status halay_loss_scale_adjust(halay_loss_scale *scale, bool is_finite);

/* An array of float32, float16 or bfloat16. The struct has no `size`, because it will not grow. */
typedef struct halay_array {
  void *data;
  int64_t length;
  halay_dtype dtype;
} halay_array;

/* A call's arrays must all be on the host, or all on the context's GPU, where the work is queued on
 * `stream`. For host arrays, the context may be NULL. An output may be the same array as an input,
 * but may not partly overlap one. */

/* to = from * scale, and to = from / scale, computed in float32 and rounded to the type of `to`. */
HALAY_API halay_status halay_scale(halay_context *context, halay_array to, halay_array from,
                                   double scale, void *stream);
HALAY_API halay_status halay_unscale(halay_context *context, halay_array to, halay_array from,
                                     double scale, void *stream);
/* Whether no element on this rank is infinite or NaN. Waits for the stream. */
HALAY_API halay_status halay_all_finite(halay_context *context, const halay_array *arrays,
                                        size_t count, bool *is_finite, void *stream);
/* to = condition ? a : b, copied bit for bit. All three arrays must have the same type. */
HALAY_API halay_status halay_select(halay_context *context, halay_array to, bool condition,
                                    halay_array a, halay_array b, void *stream);

#endif
