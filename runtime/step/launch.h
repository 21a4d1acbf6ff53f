/* Running kernels on an optimizer's tensors. */
#ifndef HALAY_RUNTIME_STEP_LAUNCH_H
#define HALAY_RUNTIME_STEP_LAUNCH_H

#include "runtime/optimizer.h"

/* The copy of the tables that kernels read. */
const kernel_tables *device_tables(const halay_optimizer *optimizer);
/* Bring that copy up to date: all that a step fills in, or only the tensors' updates. */
halay_status upload_step_tables(const halay_optimizer *optimizer, stream_handle stream);
halay_status upload_updates(const halay_optimizer *optimizer);

/* The other way. This waits for the GPU. */
halay_status download_norms(const halay_optimizer *optimizer);

/* A job with the tensors' own gradients as its one source, and their type for everything. */
kernel_args block_args(const halay_optimizer *optimizer, kernel_op op, size_t first, size_t end);
/* KERNEL_CLIP or KERNEL_LAMB_RATES. */
kernel_args global_step_args(const halay_optimizer *optimizer, kernel_op op);
kernel_op first_update_op(const halay_optimizer *optimizer);

halay_status launch_on(const halay_optimizer *optimizer, const kernel_args *args,
                       stream_handle stream);
/* On the optimizer's own stream. */
halay_status launch(const halay_optimizer *optimizer, const kernel_args *args);
/* For blocks of any sections: one launch for each run of one type. It ignores the rules. */
halay_status launch_across_types(const halay_optimizer *optimizer, kernel_op op, size_t first,
                                 size_t end, stream_handle stream);
/* Runs `op` on every block that this rank updates, with no other rank involved. */
halay_status launch_on_held(const halay_optimizer *optimizer, kernel_op op, stream_handle stream);

/* Whether `op` is the one that takes this step's statistics. */
bool op_measures(const halay_optimizer *optimizer, kernel_op op);

#endif
