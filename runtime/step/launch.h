/* Running kernels on an optimizer's tensors. */
#pragma once

#include "runtime/optimizer.h"

/* Arguments for an operation on blocks of one type, with the tensors' gradients as its source. */
kernel_args block_args(const halay_optimizer *optimizer, kernel_op op, size_t first, size_t end);
/* Whether `op` is the one that takes this step's statistics. */
bool op_takes_statistics(const halay_optimizer *optimizer, kernel_op op);

halay_status launch_on(const halay_optimizer *optimizer, const kernel_args *args,
                       stream_handle stream);
/* Launches on the optimizer's own stream. */
halay_status launch(const halay_optimizer *optimizer, const kernel_args *args);
/* Takes blocks of any sections, frozen or not, with one launch for each run of one type. */
halay_status launch_across_types(const halay_optimizer *optimizer, kernel_op op, size_t first,
                                 size_t end, stream_handle stream);
/* Takes blocks of one type, and reads only this rank's gradients or its stored sums. */
halay_status launch_locally(const halay_optimizer *optimizer, kernel_op op, size_t first,
                            size_t end, halay_dtype type, stream_handle stream);
halay_status launch_norm_phase(const halay_optimizer *optimizer, kernel_op op,
                               stream_handle stream);

/* Collective. Among the holders, allgathers a table in CPU memory that is laid out like the norms.
 */
halay_status allgather_block_table(const halay_optimizer *optimizer, void *table,
                                   size_t entry_bytes);
/* Copies the norms that the kernels took to the host's table. This waits for the GPU. */
halay_status download_norms(const halay_optimizer *optimizer);
