/* Registering tensors and looking them up. */
#pragma once

#include "runtime/optimizer.h"

size_t param_bytes(const halay_param *param);
/* Fails if `param` is NULL or a variable. */
halay_status param_check_trained(const halay_param *param, const char *call);
/* Checks the alignment and the device of memory for the tensor's `part`, which may be NULL. */
halay_status param_check_memory(const halay_param *param, const void *memory, const char *part);

void param_point_at(halay_param *param, void *data, void *grad);
/* Gives memory to a variable that was added without any. */
halay_status param_allocate_variable(halay_param *param);
/* Commits the next tensor, with the memory that the commit chose for it. */
void param_commit(halay_param *param, void *data, void *grad);
void params_free(halay_optimizer *optimizer);
/* Fails if the algorithm of the tensor's group cannot take it. */
halay_status param_check_shape(const halay_param *param);
