/* Halay: distributed data-parallel training. This header includes all the others.
 *
 *   halay_context *context;
 *   halay_optimizer *optimizer;
 *   halay_param *weight;
 *   halay_init(NULL, &context);
 *   halay_optimizer_create(context, "lamb", NULL, &optimizer);
 *   halay_optimizer_add(optimizer, "fc/weight", HALAY_F32, (int64_t[]){10, 784}, 2, &weight);
 *   halay_optimizer_commit(optimizer);
 *   initialize(halay_param_data(weight));
 *   halay_optimizer_broadcast(optimizer, 0);
 *   while (more_batches()) {
 *     backward(halay_param_data(weight), halay_param_grad(weight));
 *     halay_step(optimizer, NULL);
 *   }
 *   halay_shutdown(context);
 *
 * These conventions hold for every call:
 * - All ranks must make a call marked "Collective", in the same order. The call blocks until all
 *   have made it or the context's timeout passes. Any other call is local, and says if it waits.
 * - One thread at a time may use a context and the objects made from it. The exception is the named
 *   collectives, which any thread may call.
 * - Halay copies strings, shapes and option structs, so the caller may free them after the call.
 * - In an option struct, zero means the default. A NULL struct means all defaults. */
#ifndef HALAY_HALAY_H
#define HALAY_HALAY_H

#include <halay/callbacks.h>
#include <halay/checkpoints.h>
#include <halay/collectives.h>
#include <halay/context.h>
#include <halay/device.h>
#include <halay/dtype.h>
#include <halay/logs.h>
#include <halay/loss_scale.h>
#include <halay/optimizer.h>
#include <halay/outfeed.h>
#include <halay/param.h>
#include <halay/sampler.h>
#include <halay/schedule.h>
#include <halay/status.h>

#endif
