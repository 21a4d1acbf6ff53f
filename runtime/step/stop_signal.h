/* SIGUSR1 as a request to stop. A handler belongs to the process, so this is not a context's. */
#ifndef HALAY_RUNTIME_STEP_STOP_SIGNAL_H
#define HALAY_RUNTIME_STEP_STOP_SIGNAL_H

#include <stdbool.h>

void stop_signal_listen(void);
/* Whether one has come since `seen` was last given here. */
bool stop_signal_has_come(unsigned *seen);

#endif
