/* Running kernels on an optimizer's tensors. */
#ifndef HALAY_RUNTIME_LAUNCH_H
#define HALAY_RUNTIME_LAUNCH_H

#include "runtime/optimizer.h"

/* A job over a whole section, with the tensors' own gradients as its one source. */
kernel_job section_job(const halay_optimizer *optimizer, size_t section_index, kernel_op op);

halay_status launch(const halay_optimizer *optimizer, const kernel_job *job);

/* Runs `op` on every block, with no other rank involved. */
halay_status launch_everywhere(const halay_optimizer *optimizer, kernel_op op);

#endif
