#include "runtime/sharding/borrowed.h"

#include "core/util.h"
#include "runtime/memory.h"
#include "runtime/model/addresses.h"
#include "runtime/model/params.h"

halay_status borrowed_update_table(halay_optimizer *optimizer, size_t first, size_t end) {
  kernel_tensor *tensors = optimizer->layout.plan.tensors;
  size_t first_changed = end;
  size_t end_changed = 0;
  for (size_t i = first; optimizer->layout.borrows_gradients && i < end; i++) {
    const halay_param *param = trained_at(optimizer, i);
    void *grad = has_grad(param) ? param->grad : NULL;
    if (tensors[i].weights == param->data && tensors[i].grad == grad) continue;
    tensors[i].weights = param->data;
    tensors[i].grad = grad;
    first_changed = min_size(first_changed, i);
    end_changed = i + 1;
  }
  if (end_changed == 0) return HALAY_OK;
  /* On a GPU, the kernels that unpack the last step's weights read the table too. */
  TRY(memory_await_weights(optimizer));
  return memory_write(optimizer, (void *)(optimizer->work.device.tables->tensors + first_changed),
                      tensors + first_changed, (end_changed - first_changed) * sizeof *tensors);
}

void borrowed_forget_gradients(halay_optimizer *optimizer) {
  for (size_t i = 0; optimizer->layout.borrows_gradients && i < optimizer->model.trained.count; i++)
    param_point_at(trained_at(optimizer, i), trained_at(optimizer, i)->data, NULL);
}

static halay_status check_call_arguments(const char *call, const halay_optimizer *optimizer,
                                         size_t first, size_t count, const void *addresses) {
  REQUIRE_IN(call, optimizer);
  if (count > 0) REQUIRE_IN(call, addresses);
  TRY(optimizer_check_ready(optimizer, call));
  if (!optimizer->layout.borrows_gradients)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s needs the option borrows_gradients", call);
  size_t tensors = optimizer->model.params.count;
  if (first <= tensors && count <= tensors - first) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s: there are not %zu tensor(s) from index %zu on, of %zu",
              call, count, first, tensors);
}

halay_status halay_optimizer_set_gradients(halay_optimizer *optimizer, size_t first, size_t count,
                                           const void *const *gradients) {
  TRY(check_call_arguments(__func__, optimizer, first, count, gradients));
  for (size_t i = 0; i < count; i++) {
    halay_param *param = optimizer->model.params.items[first + i];
    if (param->kind == PARAM_VARIABLE || param->grad == gradients[i]) continue;
    if (param->batch.is_ready)
      return FAIL(HALAY_ERROR_ORDER, "%s: another gradient of '%s' has been marked ready", __func__,
                  param->name);
    /* Asking CUDA about an address takes time, and allocators mostly repeat the last step's. */
    if (gradients[i] != optimizer->layout.plan.tensors[param->tensor].grad)
      TRY(param_check_memory(param, gradients[i], "gradient"));
    param_point_at(param, param->data, (void *)gradients[i]);
  }
  return HALAY_OK;
}

static halay_status move_weights(halay_param *param, void *weights) {
  if (param->kind == PARAM_VARIABLE || param->data == weights || param->length == 0)
    return HALAY_OK;
  if (param->kind != PARAM_ADOPTED || !weights)
    return FAIL(HALAY_ERROR_ARGUMENT, "the weights of '%s' cannot move%s", param->name,
                weights ? ", since they are in Halay's memory" : " to NULL");
  TRY(param_check_memory(param, weights, "data"));
  param_point_at(param, weights, param->grad);
  return halay_param_mark_written(param);
}

/* The reductions of gradients that are marked ready read the table, so none may run meanwhile. */
static halay_status update_whole_table(halay_optimizer *optimizer) {
  size_t count = optimizer->model.trained.count;
  if (optimizer->batch.status != BATCH_MARKED_READY)
    return borrowed_update_table(optimizer, 0, count);
  gpu_context *gpu = optimizer->context->gpu;
  pthread_mutex_lock(&optimizer->context->engine->progress_lock);
  halay_status status = gpu ? gpu_drain(gpu) : HALAY_OK;
  if (status == HALAY_OK) status = borrowed_update_table(optimizer, 0, count);
  if (status == HALAY_OK && gpu) status = gpu_finish(gpu, optimizer->stream);
  pthread_mutex_unlock(&optimizer->context->engine->progress_lock);
  return status;
}

halay_status halay_optimizer_set_weights(halay_optimizer *optimizer, size_t first, size_t count,
                                         void *const *weights) {
  TRY(check_call_arguments(__func__, optimizer, first, count, weights));
  halay_status status = HALAY_OK;
  for (size_t i = 0; i < count && status == HALAY_OK; i++)
    status = move_weights(optimizer->model.params.items[first + i], weights[i]);
  if (status == HALAY_OK) status = addresses_check_moved(&optimizer->model);
  if (status == HALAY_OK) return update_whole_table(optimizer);
  /* The kernels' table still has the old addresses. */
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    param_point_at(trained_at(optimizer, i), optimizer->layout.plan.tensors[i].weights,
                   trained_at(optimizer, i)->grad);
  return status;
}
