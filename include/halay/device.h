/* Tensors on a GPU. Every call here works on the CPU too, so one program can serve both.
 *
 * With halay_options.device "cuda", halay_init gives each rank the visible GPU that falls to its
 * local rank, and makes it the thread's current one; "cuda:N" names the GPU. "auto" is "cuda" if
 * every rank has a GPU, and otherwise says why and uses the CPU. "deferred" is the CPU, with no
 * call into CUDA, until halay_bind_gpu.
 *
 * All tensors, adopted ones and variables included, are then in that GPU's memory. Calls queue
 * their work on the optimizer's stream and return, unless they say that they wait. */
#ifndef HALAY_DEVICE_H
#define HALAY_DEVICE_H

#include <halay/param.h>

/* Whether the library was built for GPUs, whatever this machine has. */
HALAY_API bool halay_has_cuda(void);

/* Moves a "deferred" context to visible GPU `index`, or for -1 to the local rank's. Each rank calls
 * it alone, from one thread at a time, before its first optimizer or operation on the GPU; the same
 * GPU again is no error. A current device that the thread has chosen stays. It gives
 * HALAY_ERROR_ORDER if the context has another GPU or an optimizer on the CPU, and
 * HALAY_ERROR_UNSUPPORTED if the GPU cannot be used; the context then stays as it was. A rank in
 * halay_join that has no GPU yet takes its local rank's when an operation on GPUs needs it. */
HALAY_API halay_status halay_bind_gpu(halay_context *context, int index);

/* "cpu", or the GPU's model. */
HALAY_API const char *halay_device_name(const halay_context *context);
/* As for cudaSetDevice; -1 on the CPU, and for NULL. */
HALAY_API int halay_gpu_index(const halay_context *context);

/* `stream` is a cudaStream_t; at first it is the legacy default stream. The new stream waits for
 * the old, which must still exist. cudaStreamPerThread is refused, since it is another stream on
 * Halay's own thread. */
HALAY_API halay_status halay_optimizer_set_stream(halay_optimizer *optimizer, void *stream);

/* Copy from and to any host memory, in the stream's order. The host's side is done with on return,
 * and both come after any weights that are still arriving. halay_download waits. So does an upload
 * or a step while eight earlier ones, or 8 MiB, are still queued. An upload to weights marks them
 * as written. */
HALAY_API halay_status halay_upload(halay_optimizer *optimizer, void *to, const void *host,
                                    size_t bytes);
HALAY_API halay_status halay_download(halay_optimizer *optimizer, void *host, const void *from,
                                      size_t bytes);

/* Waits for the stream and the newest weights. Unlike cudaStreamSynchronize it has a deadline, and
 * reports a fault on any rank. */
HALAY_API halay_status halay_synchronize(halay_optimizer *optimizer);

/* Collective. halay_step, except that the stream goes on while the new weights arrive, in the order
 * the tensors were added. Call halay_param_wait before work that reads or writes one's weights.
 * If weights were still arriving and the program waits for none, the next step gives
 * HALAY_ERROR_ORDER, unless this rank has no gradient or a sample weight of 0. */
HALAY_API halay_status halay_step_async(halay_optimizer *optimizer, halay_step_report *report);
/* Makes the stream wait for this tensor's new weights. The host does not wait. */
HALAY_API halay_status halay_param_wait(halay_param *param);

#endif
