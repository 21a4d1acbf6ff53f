/* Finding tensors by the memory that they lie in. */
#pragma once

#include "runtime/model/model.h"

/* Fails if a tensor that waits for a commit overlaps any other. Tied weights that were adopted
 * twice would be updated twice, by ranks that race. */
halay_status addresses_check_new(tensor_model *model);
/* Makes the same check of all tensors, after some have moved. */
halay_status addresses_check_moved(tensor_model *model);

typedef halay_status address_visitor(halay_param *param, bool is_gradient, const char *call);
/* Calls `visit` for each committed tensor whose data or gradient overlaps the memory. */
halay_status addresses_visit(tensor_model *model, const void *memory, size_t bytes,
                             address_visitor *visit, const char *call);
