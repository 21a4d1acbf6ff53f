/* KERNEL_CLIP finds the gradient's norm, and decides whether the step is skipped. So that the host
 * need not wait for a GPU, it counts a step as applied when it queues it. If the result says
 * otherwise, the step is taken back here. */
#pragma once

#include "runtime/optimizer.h"

/* Reads the latest step's result into the report, the counts and the loss scale. It may wait for
 * the GPU. */
halay_status clip_result_await(halay_optimizer *optimizer);
/* Does clip_result_await only under a dynamic loss scale or skip_grad_norm, since the next step's
 * scale and update counts then depend on the result. */
halay_status clip_result_await_if_skippable(halay_optimizer *optimizer);

/* Moves the kernels' record into optimizer->steps.non_finite, and takes back the steps that they
 * skipped. It waits for the GPU, and must follow clip_result_await. */
halay_status clip_result_read_non_finite(halay_optimizer *optimizer);
