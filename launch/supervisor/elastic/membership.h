/* Decides which hosts the job uses, and when a running attempt should give way to another. */
#pragma once

#include "launch/supervisor/attempt.h"

/* Makes the hosts of the list the job's. Any other host is withdrawn. */
void membership_set_hosts(job *self, const host_list *list);
/* Starts a daemon on each of the job's hosts that has none, unless that host is cooling down. */
void membership_connect(job *self);
/* Handles the status of the discovery script, which has ended. */
void membership_end_discovery(job *self, int status);
/* For an elastic job, after each event. This runs the discovery script, connects and releases
 * hosts, and asks for a restart if the hosts have changed. */
void membership_follow(attempt *self);
