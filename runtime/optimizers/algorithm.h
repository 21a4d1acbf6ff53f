/* The descriptor of an optimization algorithm. The step, the checkpoints and the allocation of
 * state all read it, so none of them has a list of algorithms. */
#pragma once

#include "core/status.h"
#include "kernels/matrix_backend.h"
#include "kernels/ops.h"

/* Every algorithm's hyperparameters begin with these four. */
enum { HYPER_LR, HYPER_WEIGHT_DECAY, HYPER_MAX_GRAD_NORM, HYPER_SKIP_GRAD_NORM, FIRST_OWN_HYPER };
#define COMMON_HYPERS                                                                              \
  {"lr", not_negative}, {"weight_decay", not_negative}, {"max_grad_norm", not_negative}, {         \
    "skip_grad_norm", not_negative                                                                 \
  }

/* State is float32, with an element for each weight. A 16-bit tensor also has master weights. */
enum { SLOT_M, SLOT_V, SLOT_MASTER, STATE_SLOTS };

enum { MAX_HYPERS = 16, MAX_PHASES = 3 };

/* Returns NULL for a valid value, and otherwise what the value must be. */
typedef const char *value_check(double value);
value_check not_negative, below_one, up_to_one, zero_or_one;

/* A parameter group's hyperparameters. Ranks compare and broadcast the struct whole. */
typedef struct group_values {
  double hypers[MAX_HYPERS];
  double lr_before_change; /* the rate that momentum correction starts from, or NO_CORRECTION */
} group_values;

#define NO_CORRECTION (-1.0)

/* What one tensor's coefficients depend on. */
typedef struct update_inputs {
  const group_values *group;
  int64_t update_count; /* 1 in the tensor's first update */
  double weight_decay;  /* 0 if the tensor matches no_decay */
  bool no_adapt;
} update_inputs;

typedef enum phase_kind {
  PASS,        /* runs its kernel over the blocks */
  NORM_PHASE,  /* runs its kernel on the norms of all blocks */
  MATRIX_PHASE /* has no kernel, and orthogonalizes each tensor's direction as a whole matrix */
} phase_kind;

typedef struct step_phase {
  phase_kind kind;
  kernel_op op;
} step_phase;

typedef struct algorithm_descriptor {
  const char *name;            /* in messages */
  const char *checkpoint_name; /* in a checkpoint's manifest, so it never changes */
  struct {
    const char *name;
    value_check *check;
  } hypers[MAX_HYPERS];
  const char *state_slots[SLOT_MASTER]; /* the names of those that its row's traits use */

  step_phase phases[MAX_PHASES]; /* the first runs its kernel from kernels/optimizers.h */
  size_t phase_count;
  /* Coefficients are worked out in double and rounded once. docs/numerics.md has the formulas. */
  kernel_coefficients (*coefficients)(update_inputs in);

  /* The rest is optional. `check_together` returns NULL, or why the values conflict. */
  const char *(*check_together)(const double *hypers);
  double (*momentum)(const group_values *group); /* for the step's report */
  /* For a matrix phase. All the algorithm's tensors must then be matrices. */
  newton_schulz_settings (*matrix_settings)(const group_values *group, int rows, int columns);
  bool corrects_momentum; /* it reads lr_before_change */
} algorithm_descriptor;

/* A name that halay_optimizer_create takes: an algorithm with one library's defaults. */
typedef struct preset {
  const char *name; /* NULL ends a list of presets */
  const algorithm_descriptor *algorithm;
  const double *hypers; /* MAX_HYPERS of them; NaN for one that the program must set */
  const char *const *no_decay, *const *no_adapt; /* optional patterns, ending with NULL */
} preset;

static inline kernel_op first_kernel(const algorithm_descriptor *self) {
  return self->phases[0].op;
}

static inline bool takes_matrices(const algorithm_descriptor *self) {
  return self->matrix_settings != NULL;
}

halay_status preset_find(const char *name, const preset **found);

bool hyper_exists(const algorithm_descriptor *self, const char *name);
halay_status hyper_find(const algorithm_descriptor *self, const char *name, size_t *index);
halay_status hyper_check_value(const algorithm_descriptor *self, size_t index, double value);
/* A commit or a step makes this check, so that the program can set the values in any order. */
halay_status hyper_check_together(const algorithm_descriptor *self, const double *hypers,
                                  size_t group);
