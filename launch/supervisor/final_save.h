/* The snapshot may be the only copy of a run, so a job that ends unfinished writes it to disk. */
#pragma once

#include "launch/supervisor/job.h"

/* Gathers the snapshot, if there is one, on a host that then saves it. SIGINT cuts this short. */
void final_save(job *self);
