/* Training on a GPU. Every call here also works on the CPU, so one program can serve both.
 *
 * halay_options.device chooses the GPU, as docs/gpus.md describes, and halay_init makes it the
 * thread's current device. All tensors, including adopted ones and variables, must then be in that
 * GPU's memory. A call queues its work on the optimizer's stream and returns, unless its comment
 * says that it waits. */
#ifndef HALAY_DEVICE_H
#define HALAY_DEVICE_H

#include <halay/param.h>

/* Whether the library was built for GPUs. The machine may still have none. */
HALAY_API bool halay_has_cuda(void);

/* Moves a "deferred" context to visible GPU `index`, or to the local rank's GPU if `index` is -1.
 * The call is not collective. Make it from one thread at a time, before the rank's first optimizer
 * or GPU operation; naming the same GPU again is harmless. If the thread has already selected a
 * current device, that choice stays.
 *
 * The call gives HALAY_ERROR_ORDER if the context has another GPU or an optimizer on the CPU, and
 * HALAY_ERROR_UNSUPPORTED if the GPU cannot be used. The context is then unchanged. A rank in
 * halay_join that has no GPU yet takes its local rank's GPU when an operation needs one. */
HALAY_API halay_status halay_bind_gpu(halay_context *context, int index);

/* "cpu", or the GPU's model. */
HALAY_API const char *halay_device_name(const halay_context *context);
/* The GPU's number, as cudaSetDevice takes it; -1 on the CPU, and for NULL. */
HALAY_API int halay_gpu_index(const halay_context *context);

/* `stream` is a cudaStream_t, and replaces the legacy default stream. The new stream waits for the
 * previous one, which must still exist. cudaStreamPerThread is refused, because it would mean a
 * different stream on Halay's background thread. */
HALAY_API halay_status halay_optimizer_set_stream(halay_optimizer *optimizer, void *stream);

/* These calls copy from and to any host memory, in the stream's order and after any new weights
 * that are still arriving. You may reuse the host memory on return. halay_download always waits. An
 * upload, like a step, waits only while eight earlier ones, or 8 MiB, are still queued. An upload
 * to a tensor's weights marks them as written. */
HALAY_API halay_status halay_upload(halay_optimizer *optimizer, void *to, const void *host,
                                    size_t bytes);
HALAY_API halay_status halay_download(halay_optimizer *optimizer, void *host, const void *from,
                                      size_t bytes);

/* Waits for the stream and for the latest step's weights. Unlike cudaStreamSynchronize, this call
 * has a deadline, and reports a fault on any rank. */
HALAY_API halay_status halay_synchronize(halay_optimizer *optimizer);

/* Collective. Like halay_step, but the stream does not wait for the new weights, which arrive in
 * the order in which the tensors were added. Call halay_param_wait before work that uses a tensor's
 * weights. If weights were still arriving and the program waits for no tensor, the next step gives
 * HALAY_ERROR_ORDER, unless this rank has no gradient or a sample weight of 0. */
HALAY_API halay_status halay_step_async(halay_optimizer *optimizer, halay_step_report *report);
/* Makes the stream wait for this tensor's new weights. The host does not wait. */
HALAY_API halay_status halay_param_wait(halay_param *param);

#endif
