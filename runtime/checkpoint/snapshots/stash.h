/* The copy that halay_optimizer_stash_state keeps of this rank's optimizer state. */
#pragma once

typedef struct state_stash state_stash;

/* NULL is ignored. */
void stash_free(state_stash *self);
