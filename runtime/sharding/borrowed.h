/* Memory that a framework owns and may move: borrowed gradients, and adopted weights. The public
 * calls note the addresses in the tensors, and the kernels' table follows. */
#pragma once

#include "runtime/optimizer.h"

/* Points the kernels at the present memory of the trained tensors from `first` to `end`. */
halay_status borrowed_update_table(halay_optimizer *optimizer, size_t first, size_t end);
/* The framework may free the gradients once a step has ended. */
void borrowed_forget_gradients(halay_optimizer *optimizer);
