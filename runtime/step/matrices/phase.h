/* The matrix phase gathers each matrix's direction to the rank that it is assigned to, which
 * orthogonalizes it and sends each piece back to all who hold it. Replicas therefore stay identical
 * even if the ranks' BLAS libraries round differently. */
#pragma once

#include "runtime/optimizer.h"

/* Collective. Runs in the order of the optimizer's stream. */
halay_status matrix_phase_run(halay_optimizer *optimizer, const algorithm_descriptor *algorithm);
