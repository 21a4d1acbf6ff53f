#include "runtime/model/addresses.h"

#include "runtime/model/params.h"

#include <search.h>
#include <stdlib.h>

typedef struct extent {
  uintptr_t start, end;
  halay_param *param;
  bool is_gradient;
} extent;

/* The extents in a tree never overlap each other, so a search finds one that overlaps the key. */
static int compare_overlap(const void *a, const void *b) {
  const extent *left = a;
  const extent *right = b;
  return (left->start >= right->end) - (left->end <= right->start);
}

/* The extent is empty if the tensor has no such memory yet, or has only borrowed it. */
static extent extent_of(halay_param *param, bool is_gradient) {
  uintptr_t start = (uintptr_t)(is_gradient ? param->grad : param->data);
  if (is_gradient && param->optimizer->layout.borrows_gradients) start = 0;
  return (extent){start, start + (start ? param_bytes(param) : 0), param, is_gradient};
}

static const extent *find(void *const *tree, extent key) {
  extent **node = key.start < key.end ? tfind(&key, tree, compare_overlap) : NULL;
  return node ? *node : NULL;
}

static halay_status insert(void **tree, extent one) {
  if (one.start == one.end || find(tree, one)) return HALAY_OK;
  extent *copy = malloc(sizeof *copy);
  if (copy) *copy = one;
  if (copy && tsearch(copy, tree, compare_overlap)) return HALAY_OK;
  free(copy);
  return OUT_OF_MEMORY("checking the tensors");
}

/* Committed tensors join the tree only once there is something to look up in it. */
static halay_status index_committed(tensor_model *model) {
  for (; model->indexed_params < model->committed; model->indexed_params++) {
    halay_param *param = model->params.items[model->indexed_params];
    TRY(insert(&model->by_address, extent_of(param, false)));
    TRY(insert(&model->by_address, extent_of(param, true)));
  }
  return HALAY_OK;
}

static halay_status check_and_insert(tensor_model *model, void **new_tensors, extent one) {
  if (one.start == one.end) return HALAY_OK;
  const extent *other = find(new_tensors, one);
  if (!other) other = find(&model->by_address, one);
  if (!other) return insert(new_tensors, one);
  return FAIL(HALAY_ERROR_ARGUMENT,
              "the %s of '%s' overlaps the %s of '%s'; add a shared tensor only once",
              other->is_gradient ? "gradient" : "data", other->param->name,
              one.is_gradient ? "gradient" : "data", one.param->name);
}

static halay_status check_from(tensor_model *model, size_t first) {
  void *new_tensors = NULL;
  halay_status status = HALAY_OK;
  for (size_t i = first; i < model->params.count; i++)
    for (int is_gradient = 0; is_gradient < 2 && status == HALAY_OK; is_gradient++)
      status =
          check_and_insert(model, &new_tensors, extent_of(model->params.items[i], is_gradient));
  tdestroy(new_tensors, free);
  return status;
}

halay_status addresses_check_new(tensor_model *model) {
  for (size_t i = model->committed; i < model->params.count; i++)
    if (((halay_param *)model->params.items[i])->data) TRY(index_committed(model));
  return check_from(model, model->committed);
}

halay_status addresses_check_moved(tensor_model *model) {
  tdestroy(model->by_address, free);
  model->by_address = NULL;
  model->indexed_params = 0;
  return check_from(model, 0);
}

/* NOLINTNEXTLINE(misc-no-recursion): it goes no deeper than the tree */
static halay_status visit_range(const tensor_model *model, uintptr_t start, uintptr_t end,
                                address_visitor *visit, const char *call) {
  const extent *found = find(&model->by_address, (extent){.start = start, .end = end});
  if (!found) return HALAY_OK;
  TRY(visit_range(model, start, found->start, visit, call));
  TRY(visit(found->param, found->is_gradient, call));
  return visit_range(model, found->end, end, visit, call);
}

halay_status addresses_visit(tensor_model *model, const void *memory, size_t bytes,
                             address_visitor *visit, const char *call) {
  TRY(index_committed(model));
  return visit_range(model, (uintptr_t)memory, (uintptr_t)memory + bytes, visit, call);
}
