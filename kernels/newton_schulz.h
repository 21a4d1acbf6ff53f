/* Muon's Newton-Schulz iteration, for every device. */
#pragma once

#include "kernels/matrix_backend.h"

/* Proportional to the time that one iteration takes. */
double newton_schulz_cost(size_t rows, size_t columns);
/* Apart from padding, the scratch is at most this many times as large as the matrix. */
enum { MAX_SCRATCH_RATIO = 3 };
size_t newton_schulz_scratch_bytes(size_t rows, size_t columns);

halay_status newton_schulz_run(matrix_backend *device, const whole_matrix *matrix, void *scratch,
                               stream_handle stream);
