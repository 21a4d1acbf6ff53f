/* Each library's defaults. docs/numerics.md has the same table. */
#include "runtime/optimizers/hyperparameters.h"

#include "core/names.h"
#include "core/util.h"

#include <math.h>

#define ADAM [HYPER_LR] = 1e-3, [HYPER_BETA1] = 0.9, [HYPER_BETA2] = 0.999
#define ANY_LAMB ADAM, [HYPER_EPS] = 1e-6, [HYPER_DEBIAS] = 1, [HYPER_GRAD_AVERAGING] = 1

static const double pytorch_adamw[HYPER_COUNT] = {
    ADAM, [HYPER_EPS] = 1e-8, [HYPER_WEIGHT_DECAY] = 0.01, [HYPER_DECAY_TIMES_LR] = 1};
static const double graphcore_adamw[HYPER_COUNT] = {ADAM, [HYPER_EPS] = 1e-6};
static const double tfaddons_adamw[HYPER_COUNT] = {
    ADAM, [HYPER_EPS] = 1e-7, [HYPER_WEIGHT_DECAY] = NAN, [HYPER_EPS_HAT] = 1};
static const double keras_adamw[HYPER_COUNT] = {
    ADAM, [HYPER_EPS] = 1e-7, [HYPER_WEIGHT_DECAY] = 0.004, [HYPER_DECAY_TIMES_LR] = 1,
    [HYPER_EPS_HAT] = 1};

static const double optax_lamb[HYPER_COUNT] = {ANY_LAMB, [HYPER_ALWAYS_ADAPT] = 1};
static const double timm_lamb[HYPER_COUNT] = {
    ANY_LAMB, [HYPER_WEIGHT_DECAY] = 0.01, [HYPER_MAX_GRAD_NORM] = 1};
static const double bert_lamb[HYPER_COUNT] = {
    ANY_LAMB, [HYPER_ALWAYS_ADAPT] = 1, [HYPER_APPLY_FP16] = 1};
static const char *const bert_no_decay[] = {"bias", "beta", NULL};
static const char *const bert_no_adapt[] = {"bias", "beta", "gamma", NULL};

static const double pytorch_sgd[HYPER_COUNT] = {[HYPER_LR] = 1e-3};
static const double keras_sgd[HYPER_COUNT] = {[HYPER_LR] = 0.01};

static const preset presets[] = {
    {"adamw", ADAMW, pytorch_adamw, NULL, NULL},
    {"lamb", LAMB, optax_lamb, NULL, NULL},
    {"sgd", PYTORCH_SGD, pytorch_sgd, NULL, NULL},
    {"pytorch/adamw", ADAMW, pytorch_adamw, NULL, NULL},
    {"keras/adamw", ADAMW, keras_adamw, NULL, NULL},
    {"tfaddons/adamw", ADAMW, tfaddons_adamw, NULL, NULL},
    {"graphcore/adamw", ADAMW, graphcore_adamw, NULL, NULL},
    {"optax/lamb", LAMB, optax_lamb, NULL, NULL},
    {"timm/lamb", LAMB, timm_lamb, NULL, NULL},
    {"apex/lamb", LAMB, timm_lamb, NULL, NULL},
    {"graphcore/lamb", LAMB, optax_lamb, NULL, NULL},
    {"pytorch/sgd", PYTORCH_SGD, pytorch_sgd, NULL, NULL},
    {"keras/sgd", KERAS_SGD, keras_sgd, NULL, NULL},
    {"graphcore-bert/AdamW", ADAMW, graphcore_adamw, NULL, NULL},
    {"graphcore-bert/LAMB", LAMB, bert_lamb, bert_no_decay, bert_no_adapt},
};

halay_status preset_find(const char *name, const preset **found) {
  const char *names[LENGTH(presets)];
  for (size_t i = 0; i < LENGTH(presets); i++) names[i] = presets[i].name;
  size_t index = 0;
  TRY(names_find("optimizer", name, names, LENGTH(presets), &index));
  *found = &presets[index];
  return HALAY_OK;
}
