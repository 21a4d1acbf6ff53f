/* A loss scale keeps small 16-bit gradients from vanishing. The program multiplies its loss by the
 * scale before the backward pass, and the step divides by it again, in float32. */
#ifndef HALAY_LOSS_SCALE_H
#define HALAY_LOSS_SCALE_H

#include <halay/optimizer.h>

typedef enum halay_scale_mode {
  HALAY_SCALE_NONE = 0,
  HALAY_SCALE_STATIC = 1, /* an overflow is an error, as with none */
  HALAY_SCALE_DYNAMIC = 2 /* all ranks skip a step that overflows, and the scale adapts */
} halay_scale_mode;

typedef struct halay_loss_scale {
  size_t size;
  halay_scale_mode mode;
  double scale; /* a float32's value; a dynamic one's default is 32768 */

  /* For a dynamic scale. */
  int64_t counter;   /* finite steps since it last changed */
  int64_t period;    /* after this many it grows; default: 2000 */
  double factor;     /* by this, and it shrinks by this after an overflow; default: 2 */
  double min_scale;  /* but not below this; default: 1 */
  int64_t max_skips; /* in a row there, after which an overflow is an error; default: 10 */
} halay_loss_scale;

#define HALAY_LOSS_SCALE_DEFAULTS .size = sizeof(halay_loss_scale)

/* Between batches, and the same on all ranks. NULL is no scale. */
HALAY_API halay_status halay_optimizer_set_loss_scale(halay_optimizer *optimizer,
                                                      const halay_loss_scale *scale);
/* The scale for the next backward pass. A dynamic one waits for the GPU to judge the latest step,
 * so ask after queueing the forward pass. */
HALAY_API halay_status halay_optimizer_get_loss_scale(halay_optimizer *optimizer,
                                                      halay_loss_scale *scale);

/* ---- The parts, for a loop of your own. */

/* Fills in the defaults, and moves a dynamic scale on by one step. */
HALAY_API halay_status halay_loss_scale_adjust(halay_loss_scale *scale, bool is_finite);

/* Of float32, float16 or bfloat16. This struct will not grow. */
typedef struct halay_array {
  void *data;
  int64_t length;
  halay_dtype dtype;
} halay_array;

/* A call's arrays are all on the host, or all on the context's GPU, where the work is queued on
 * `stream`. For the host the context may be NULL. An output may be an input, but not overlap one.
 */

/* to = from * scale, and to = from / scale: in float32, then rounded to the type of `to`. */
HALAY_API halay_status halay_scale(halay_context *context, halay_array to, halay_array from,
                                   double scale, void *stream);
HALAY_API halay_status halay_unscale(halay_context *context, halay_array to, halay_array from,
                                     double scale, void *stream);
/* Whether no element on this rank is infinite or NaN. Waits for the stream. */
HALAY_API halay_status halay_all_finite(halay_context *context, const halay_array *arrays,
                                        size_t count, bool *is_finite, void *stream);
/* to = condition ? a : b, bit for bit. All three have one type. */
HALAY_API halay_status halay_select(halay_context *context, halay_array to, bool condition,
                                    halay_array a, halay_array b, void *stream);

#endif
