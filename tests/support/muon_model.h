/* Muon's formula for one matrix, in double and with plain loops. */
#pragma once

#include <stddef.h>

/* Updates the weights and the momentum with the preset's defaults, apart from the rate. */
void muon_model_update(size_t rows, size_t columns, double lr, const double *grad, double *momentum,
                       double *weights);
