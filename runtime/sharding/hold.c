/* A hold is a reference count on a section's weights and gradients. With it, a framework's tensors
 * can outlive the optimizer. */
#include "collectives/transport/host/window.h"
#include "core/os/pages.h"
#include "runtime/model/params.h"

#include <stdatomic.h>
#include <stdlib.h>

struct halay_hold {
  atomic_size_t owners;
  void *memory;
  size_t bytes;
  bool is_window;
};

static halay_status share_ownership(section *part) {
  halay_hold *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a hold");
  *made = (halay_hold){1, part->memory.memory, part->memory.bytes, part->memory.window != NULL};
  if (made->is_window) window_give_mapping(part->memory.window, &made->memory, &made->bytes);
  part->hold = made;
  return HALAY_OK;
}

halay_status halay_param_hold(halay_param *param, halay_hold **hold) {
  REQUIRE(hold);
  *hold = NULL;
  TRY(param_check_trained(param, __func__));
  if (!is_committed(param))
    return FAIL(HALAY_ERROR_ORDER, "%s: '%s' has not been committed", __func__, param->name);
  if (param->kind != PARAM_OWNED || param->optimizer->context->gpu)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: '%s' is not in Halay's memory on the CPU", __func__,
                param->name);
  section *part = section_at(param->optimizer, param->layout.section);
  if (!part->hold) TRY(share_ownership(part));
  part->hold->owners++;
  *hold = part->hold;
  return HALAY_OK;
}

void halay_hold_release(halay_hold *hold) {
  if (!hold || --hold->owners > 0) return;
  if (hold->is_window)
    pages_unmap(hold->memory, hold->bytes);
  else
    host_allocator.release(&host_allocator, hold->memory, hold->bytes);
  free(hold);
}
